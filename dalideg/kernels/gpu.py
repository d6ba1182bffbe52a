"""Utilities to compile and launch GPU kernels. Importing this module requires CuPy.

Arrays are one-dimensional. CuPy keeps C types, so loaded values and thread indices are cast to int32, and
sample offsets to int64.
"""

import sys
import warnings
from functools import cache, lru_cache
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import cupy
import numpy as np
import torch
from cupyx import jit
from cupyx.jit import _cuda_types
from cupyx.jit._internal_types import BuiltinFunc, Data

from dalideg.kernels import arithmetic, layout
from dalideg.kernels.arithmetic import Memory

THREADS = 256

int32: Any = np.int32
int64: Any = np.int64

_compiled_kernels: dict[object, Any] = {}


class KernelBatch(NamedTuple):
    """The buffers and image size of the samples in one kernel launch."""

    images: torch.Tensor
    plan: torch.Tensor
    levels: torch.Tensor
    scratch: torch.Tensor
    height: int
    width: int
    scratch_stride: int  # bytes of scratch per sample

    @property
    def scalar_arguments(self) -> list[int]:
        return [self.height, self.width, self.levels.shape[1], self.scratch_stride]


def launch(kernel: Any, block_count: int, tensors: list[torch.Tensor], scalars: list[int]) -> None:
    """Launch `kernel` on torch's current CUDA stream, with `tensors` and then int32 `scalars`."""
    device = tensors[0].device
    stream = _wrap_stream(device.index, torch.cuda.current_stream(device).cuda_stream)
    arrays = [
        _wrap_memory(tensor.data_ptr(), tensor.numel(), tensor.dtype, device.index) for tensor in tensors
    ]
    arguments = (*arrays, *map(np.int32, scalars))
    # CuPy takes 100 us to infer argument types, so the compiled function is cached per signature.
    key = (kernel, device, *[(array.dtype, array._index_32_bits) for array in arrays])
    with cupy.cuda.Device(device.index):
        if key in _compiled_kernels:
            _compiled_kernels[key]((block_count,), (THREADS,), arguments, 0, stream)
            return
        new_kernel = rawkernel(kernel._func)
        new_kernel((block_count,), (THREADS,), arguments, stream=stream)
        ((_compiled_kernels[key], _),) = new_kernel._cache.values()


@cache
def _wrap_stream(device: int, handle: int) -> Any:
    """Wrap a CUDA stream handle as a CuPy stream."""
    with cupy.cuda.Device(device):
        return cupy.cuda.Stream.from_external(SimpleNamespace(__cuda_stream__=lambda: (0, handle)))


@lru_cache(maxsize=4096)  # torch's allocator returns the same addresses again and again
def _wrap_memory(address: int, length: int, dtype: torch.dtype, device: int) -> Any:
    """Describe memory that torch owns as a CuPy array. DLPack would synchronize, and take longer."""
    memory = cupy.cuda.UnownedMemory(address, length * dtype.itemsize, None, device)
    return cupy.ndarray(length, str(dtype).removeprefix("torch."), cupy.cuda.MemoryPointer(memory, 0))


def rawkernel(function: Any) -> Any:
    """Compile a CUDA kernel. CuPy warns about decorators whose name does not contain "rawkernel"."""
    with warnings.catch_warnings(action="ignore", category=FutureWarning):  # cupyx.jit is experimental
        return jit.rawkernel()(function)


def device_rawkernel(function: Any) -> Any:
    """Compile a CUDA device function."""
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        return jit.rawkernel(device=True)(function)


class _NarrowingStore(BuiltinFunc):
    """An array assignment with C's narrowing conversion, which CuPy's assignment rejects."""

    def call(self, env: Any, memory: Any, index: Any, value: Any) -> Any:
        memory, index, value = (Data.init(argument, env) for argument in (memory, index, value))
        return Data(f"{memory.code}[{index.code}] = {value.code}", _cuda_types.void)


class _UnfusedMultiply(BuiltinFunc):
    """A float64 product that NVRTC may not contract into a fused multiply-add."""

    def call(self, env: Any, first: Any, second: Any) -> Any:
        first, second = Data.init(first, env), Data.init(second, env)
        return Data(f"__dmul_rn({first.code}, {second.code})", _cuda_types.Scalar(np.float64))


_BUILTINS = {"store_value": _NarrowingStore(), "multiply_unfused": _UnfusedMultiply()}


@cache
def compile_device_module(source_module: ModuleType) -> Any:
    """Return a copy of `source_module` in which every function is a CUDA device function."""
    scope = dict(vars(source_module))
    for name, value in vars(source_module).items():
        if isinstance(value, FunctionType) and value.__module__ != source_module.__name__:
            scope[name] = getattr(compile_device_module(sys.modules[value.__module__]), name)
    scope |= {name: getattr(np, name) for name in arithmetic.CASTS} | {"sqrt": cupy.sqrt}
    for name, function in arithmetic.list_module_functions(source_module).items():
        scope[name] = _BUILTINS.get(name) or device_rawkernel(FunctionType(function.__code__, scope))
    module = ModuleType("device_functions")
    vars(module).update(scope)
    return module


ops = compile_device_module(arithmetic)


@device_rawkernel
def locate_thread_block(blocks_per_sample: int) -> tuple[int, int, int]:
    """Return this thread block's sample index, plan row offset, and block index within the sample."""
    sample = int32(jit.blockIdx.x) // blocks_per_sample
    return sample, sample * layout.PLAN_COLUMNS, int32(jit.blockIdx.x) - sample * blocks_per_sample


@device_rawkernel
def uses_family(plan: Memory, row: int, levels: Memory, level: int, family: int) -> bool:
    """Return whether the sample has visible degraded pixels and its level belongs to `family`."""
    is_visible = plan[row + layout.OUTSIDE] == layout.DEGRADED or plan[row + layout.INSIDE] == layout.DEGRADED
    return is_visible and levels[level + layout.FAMILY] == family


@device_rawkernel
def get_source_offset(plan: Memory, row: int, y: int, x: int, height: int, width: int) -> int:
    """Return the byte offset in the input batch of pixel (y, x) of the sample's flipped image."""
    column = width - 1 - x if plan[row + layout.FLIP] != 0 else x
    return int64(plan[row + layout.SOURCE]) * (height * width * 3) + (y * width + column) * 3
