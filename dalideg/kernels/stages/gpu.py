"""Stages on a GPU: one launch for a batch of variable-size images, with one pixel or value per thread."""

import sys
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import torch
from cupyx import jit
from cupyx.jit import _compile, _cuda_types
from cupyx.jit._internal_types import BuiltinFunc, Data

from dalideg.base.transfer import upload
from dalideg.kernels import gpu
from dalideg.kernels.arithmetic import Memory
from dalideg.kernels.gpu import THREADS, compile_device_module, int32, rawkernel
from dalideg.kernels.stages.constants import COLUMNS, HEIGHT, PARAMETERS, WIDTH


def run_stage(
    stage: Callable[..., None],
    parameter_count: int,
    out: torch.Tensor,
    source: torch.Tensor,
    other: torch.Tensor,
    table: torch.Tensor | None,
    samples: np.ndarray,
) -> None:
    """Launch `stage` on all rows of `samples`."""
    blocks_per_sample = -(-int((samples[:, HEIGHT] * samples[:, WIDTH]).max()) // THREADS)
    rows = upload(samples, out.device)
    # `rows` substitutes for an unused table, because an upload takes longer than most stages.
    tensors = [out, source, other, rows if table is None else table.contiguous(), rows]
    gpu.launch(
        _build_stage_kernel(stage, parameter_count),
        len(samples) * blocks_per_sample,
        tensors,
        [blocks_per_sample],
    )


class _StageCall(BuiltinFunc):
    """A call to a stage that appends its parameters from the sample's row. CuPy has no starred calls."""

    def __init__(self, stage: Callable[..., None], parameter_count: int) -> None:
        super().__init__()
        self._function = getattr(compile_device_module(sys.modules[stage.__module__]), stage.__name__)._func
        self._columns = range(PARAMETERS, PARAMETERS + parameter_count)

    def call(self, env: Any, *arguments: Any) -> Any:
        values = [Data.init(argument, env) for argument in arguments]
        *_, sample, _y, _x = values
        values += [Data(f"{sample.code}[{column}]", _cuda_types.int32) for column in self._columns]
        value_types = tuple(value.ctype for value in values)
        name, return_type = _compile._transpile_func_obj(
            self._function, ["__device__"], env.mode, value_types, None, env.generated
        )
        return Data(f"{name}({', '.join(value.code for value in values)})", return_type)


@cache
def _build_stage_kernel(stage: Callable[..., None], parameter_count: int) -> Any:
    """Return a CUDA kernel that calls `stage` once per thread."""
    call_stage = _StageCall(stage, parameter_count)

    def stage_kernel(
        out: Memory, source: Memory, other: Memory, table: Memory, samples: Memory, blocks_per_sample: int
    ) -> None:
        sample = jit.shared_memory(np.int32, COLUMNS)
        thread = int32(jit.threadIdx.x)
        sample_index = int32(jit.blockIdx.x) // blocks_per_sample
        if thread < COLUMNS:
            sample[thread] = samples[sample_index * COLUMNS + thread]
        jit.syncthreads()
        index = (int32(jit.blockIdx.x) - sample_index * blocks_per_sample) * THREADS + thread
        y = index // sample[WIDTH]
        if y < sample[HEIGHT]:
            call_stage(out, source, other, table, sample, y, index - y * sample[WIDTH])

    return rawkernel(stage_kernel)
