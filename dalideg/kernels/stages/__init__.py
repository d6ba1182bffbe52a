"""Stages: the passes of multi-pass degradations, each written once for both devices.

A stage is a function of (out, source, other, table, sample, y, x), followed by up to 7 named int32
parameters. It writes one pixel or one channel value of `out`. `sample` is a row with the columns in
`constants`. A parameter whose name ends in `_qN` is fixed-point, with N fractional bits.

On a GPU `x` is one thread's column. On a CPU it is a vector of columns, so a stage may branch only on
`sample` and its parameters. Each stage is compiled on first use.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import torch

from dalideg.base.errors import InputError
from dalideg.base.transfer import upload, upload_constant
from dalideg.kernels.ragged import RaggedBatch, get_consecutive_starts
from dalideg.kernels.stages import constants, cpu

_NO_TABLE = np.zeros(1, np.int32)


def allocate_like(
    like: RaggedBatch, sizes: Any = None, channels: int = 3, dtype: str = "uint8"
) -> RaggedBatch:
    """Allocate an uninitialized batch on the device of `like`, by default with the same image sizes."""
    out_sizes = like.sizes
    if sizes is not None:
        out_sizes = np.empty_like(out_sizes)
        out_sizes[:] = sizes
    starts, total = get_consecutive_starts(out_sizes, channels)
    if total >= 1 << 31:
        raise InputError(
            f"images of {like.sizes[0, 1]} x {like.sizes[0, 0]} are too large for this degradation"
        )
    is_on_cpu = isinstance(like.flat, np.ndarray)
    flat = np.empty(total, dtype) if is_on_cpu else like.flat.new_empty(total, dtype=getattr(torch, dtype))
    return RaggedBatch(flat, starts, out_sizes, channels)


def get_array_module(batch: RaggedBatch) -> Any:
    """Return `numpy` or `torch`, whichever holds `batch`, for functions that both name alike."""
    return np if isinstance(batch.flat, np.ndarray) else torch


@cache
def get_parameter_names(stage: Callable[..., None]) -> tuple[str, ...]:
    """Return the names of the parameters that follow `x` in the signature of `stage`."""
    names = stage.__code__.co_varnames[: stage.__code__.co_argcount]
    return names[names.index("x") + 1 :]


def run_stage(
    stage: Callable[..., None],
    out: RaggedBatch,
    source: RaggedBatch | None = None,
    *,
    other: RaggedBatch | None = None,
    table: Any = None,
    keys: np.ndarray | None = None,
    grid_like: RaggedBatch | None = None,
    per_channel: bool = False,
    **parameters: Any,
) -> RaggedBatch:
    """Call `stage` for each pixel of each sample.

    Args:
        stage: The stage function.
        out: The output buffer.
        source: The first input. The default is `out`.
        other: The second input. The default is `source`.
        table: An array that all samples share. A GPU keeps its copy of a read-only one.
        keys: One uint64 random key per sample.
        grid_like: The batch whose pixels are iterated over. The default is `out`.
        per_channel: Whether `x` indexes the channel values of a row, instead of its pixels.
        **parameters: The stage's named parameters, each a scalar or one value per sample.

    Returns:
        `out`.
    """
    source = out if source is None else source
    other = source if other is None else other
    samples = np.zeros((len(out), constants.COLUMNS), np.int32)
    samples[:, constants.HEIGHT : constants.WIDTH + 1] = (out if grid_like is None else grid_like).sizes
    if per_channel:
        samples[:, constants.WIDTH] *= out.channels
    samples[:, constants.SOURCE_HEIGHT : constants.SOURCE_WIDTH + 1] = source.sizes
    samples[:, constants.OUT] = out.starts
    samples[:, constants.SOURCE] = source.starts
    samples[:, constants.OTHER] = other.starts
    if keys is not None:
        samples[:, constants.KEY_LOW : constants.KEY_HIGH + 1] = keys.view(np.int32).reshape(-1, 2)
    names = get_parameter_names(stage)
    if len(parameters) != len(names):
        raise TypeError(f"{stage.__name__} takes the parameters {list(names)}; got {list(parameters)}")
    for column, name in enumerate(names, constants.PARAMETERS):
        samples[:, column] = parameters[name]
    if isinstance(out.flat, np.ndarray):
        table = _NO_TABLE if table is None else table.ravel()
        cpu.run_stage(stage, len(names), out.flat, source.flat, other.flat, table, samples, per_channel)
        return out
    from dalideg.kernels.stages import gpu

    if isinstance(table, np.ndarray):
        table = (upload if table.flags.writeable else upload_constant)(table, out.flat.device)
    gpu.run_stage(stage, len(names), out.flat, source.flat, other.flat, table, samples)
    return out
