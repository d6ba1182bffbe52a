"""The default engine, which runs the fused kernels: Numba on a CPU and CuPy on a GPU."""

import math
from collections.abc import Sequence
from functools import lru_cache

import numpy as np
import torch

from dalideg.base.threads import parallel_map
from dalideg.base.transfer import upload
from dalideg.degradations.levels import LevelTable
from dalideg.degradations.plan import Plan
from dalideg.engines.buffer_pool import BufferPool
from dalideg.engines.pixels import ImageBatch, Normalization
from dalideg.engines.steps import render_in_steps
from dalideg.kernels import cpu
from dalideg.kernels.dispatch import import_cuda_kernels, render_on_cpu, upload_constants


class FusedEngine:
    def __init__(self) -> None:
        self._buffer_pool = BufferPool()

    def render(
        self, images: ImageBatch, plan: Plan, normalization: Normalization | None = None
    ) -> ImageBatch:
        if plan.table.unfused_steps or (plan.step_count > 1 and not isinstance(images, np.ndarray)):
            return render_in_steps(self, images, plan, normalization)
        out: ImageBatch
        if isinstance(images, np.ndarray):
            out = _render_on_cpu(images, plan, normalization, self._buffer_pool)
        else:
            out = _render_on_gpu(images, plan, normalization)
        return out if normalization is None else torch.as_tensor(out).view(normalization.dtype)

    def render_each(self, images: Sequence[ImageBatch], plan: Plan) -> list[ImageBatch]:
        def render(index: int) -> ImageBatch:
            return self.render(images[index][None], plan[[index]].set_sources(0))[0]

        if len(images) and isinstance(images[0], np.ndarray):
            return parallel_map(render, len(images))
        return [render(index) for index in range(len(images))]


def _render_on_cpu(
    images: np.ndarray, plan: Plan, normalization: Normalization | None, pool: BufferPool
) -> np.ndarray:
    shape = (len(plan.rows), *images.shape[1:])
    if normalization is None:
        size = math.prod(shape)
        buffer = pool.allocate((size + cpu.PADDING_BYTES,), np.dtype(np.uint8))
        render_on_cpu(images, plan.rows, plan.table.rows, plan.table.families, buffer)
        return buffer[:size].reshape(shape)
    out = pool.allocate(shape, normalization.lookup.dtype)
    render_on_cpu(
        images,
        plan.rows,
        plan.table.rows,
        plan.table.families,
        out.ravel(),
        normalization.lookup,
        normalization.mean_std,
    )
    return out


@lru_cache(maxsize=64)
def _get_device_constants(
    table: LevelTable, normalization: Normalization | None, device: torch.device, stream: object
) -> tuple[torch.Tensor, ...]:
    """Cache the uploads per `stream`, so that neither uploading nor freeing them races with a kernel."""
    return upload_constants(
        table.rows, table.families, device, None if normalization is None else normalization.lookup
    )


def _render_on_gpu(images: torch.Tensor, plan: Plan, normalization: Normalization | None) -> torch.Tensor:
    kernels = import_cuda_kernels()
    device = images.device
    stream = torch.cuda.current_stream(device) if images.is_cuda else None
    levels, normal_values, lookup = _get_device_constants(plan.table, normalization, device, stream)
    return kernels.render(
        images, upload(plan.rows, device), levels, plan.table.families, normal_values, lookup
    )
