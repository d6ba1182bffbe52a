"""Select a device."""

import os

import torch

from dalideg.base.errors import InputError, check_name


def resolve_device(name: str | torch.device = "auto") -> torch.device:
    """Return the device that `name` (auto, cpu, cuda or cuda:N) selects. A GPU gets an explicit index."""
    check_name("device", str(name).partition(":")[0], ("auto", "cpu", "cuda"))
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() or _is_gpu_exposed() else "cpu"
    try:
        device = torch.device(name)
    except RuntimeError as error:
        raise InputError(f"unknown device {name!r}; expected auto, cpu, cuda or cuda:N") from error
    if device.type == "cpu":
        return torch.device("cpu")
    if not torch.cuda.is_available():
        if not _is_gpu_exposed():
            raise InputError("device cuda was requested, but no NVIDIA GPU is visible")
        raise InputError(
            f"there is an NVIDIA GPU, but torch {torch.__version__} cannot use it: install a CUDA "
            "build of torch that the driver supports (pytorch.org/get-started), or choose device cpu"
        )
    index = torch.cuda.current_device() if device.index is None else device.index
    if index >= torch.cuda.device_count():
        raise InputError(f"device {device} does not exist; {torch.cuda.device_count()} GPUs are visible")
    return torch.device("cuda", index)


def _is_gpu_exposed() -> bool:
    """Return whether the NVIDIA driver exposes a GPU, whether or not torch can use it."""
    return os.path.exists("/dev/nvidiactl") and os.environ.get("CUDA_VISIBLE_DEVICES") not in ("", "-1")


def get_total_memory(device: torch.device) -> int:
    """Return a GPU's memory in bytes. Unlike its free memory, that is equal on all ranks and in all runs."""
    return torch.cuda.get_device_properties(device).total_memory
