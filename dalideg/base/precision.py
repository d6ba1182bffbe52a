"""Select and apply a floating-point precision."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from typing import Any

import torch

from dalideg.base.errors import check_name

PRECISIONS = {"32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def resolve_precision(name: str | int, device: torch.device) -> str:
    """Return a key of PRECISIONS. `auto` selects a 16-bit type only where the hardware's is reliable."""
    check_name("precision", str(name), ("auto", *PRECISIONS))
    if name != "auto":
        return str(name)
    if device.type == "cuda":
        major, _ = torch.cuda.get_device_capability(device)
        return "bf16" if major >= 8 else "fp16" if major == 7 else "32"
    return "bf16" if has_cpu_feature("avx512_bf16") and not has_amx() else "32"


def resolve_sweep_precision(name: str | int) -> str:
    """Return the key of PRECISIONS that a sweep's scores refer to. `auto` and `mixed` reproduce 32 bits."""
    check_name("precision", str(name), ("auto", "mixed", *PRECISIONS))
    return str(name) if str(name) in PRECISIONS else "32"


def has_cpu_feature(name: str) -> bool:
    """Look up `name` in torch.cpu.get_capabilities(). torch 2.10 has only a private function for each."""
    if hasattr(torch.cpu, "get_capabilities"):
        return bool(torch.cpu.get_capabilities().get(name))
    return getattr(torch.cpu, f"_is_{name}_supported")()


def has_amx() -> bool:
    """Return whether the CPU has Intel AMX, where some small convolutions get wrong bf16 gradients."""
    return has_cpu_feature("amx_tile")


def autocast(device: torch.device, precision: str) -> AbstractContextManager[object]:
    """Return a torch.autocast context for `precision`, a key of PRECISIONS."""
    dtype = None if precision == "32" else PRECISIONS[precision]
    return torch.autocast(device.type, dtype, enabled=dtype is not None)


@contextmanager
def disable_tf32() -> Iterator[None]:
    """Compute float32 convolutions and matrix products in IEEE precision within this context."""
    backends: Any = torch.backends
    settings = backends.cudnn.conv, backends.cudnn.rnn, backends.cuda.matmul, backends.mkldnn.matmul
    with ExitStack() as exit_stack:
        for setting in settings:
            exit_stack.callback(setattr, setting, "fp32_precision", setting.fp32_precision)
        # Models and the compiler read torch's legacy flags, which raise unless they agree with these.
        with suppress(RuntimeError):
            exit_stack.callback(setattr, backends.cudnn, "allow_tf32", backends.cudnn.allow_tf32)
            backends.cudnn.allow_tf32 = False
        with suppress(RuntimeError):
            exit_stack.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
            torch.set_float32_matmul_precision("highest")
        for setting in settings:
            setting.fp32_precision = "ieee"
        yield
