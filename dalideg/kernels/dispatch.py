"""Host-side dispatch of the fused kernels: their constant arguments, scratch buffers and threads."""

import math
import os
import tempfile
from functools import cache
from pathlib import Path
from types import ModuleType

import numpy as np
import torch

from dalideg.base.errors import InputError
from dalideg.base.threads import get_thread_count, parallel_for
from dalideg.base.transfer import upload, upload_constant
from dalideg.kernels import cpu, layout
from dalideg.kernels.families.noise.tables import get_normal_quantiles
from dalideg.kernels.native import as_read_only
from dalideg.kernels.ragged import RaggedBatch

MIN_VALUES_PER_TASK = 1 << 17  # a smaller task takes less time than waking a thread
_IDENTITY_LOOKUP = as_read_only(np.tile(np.arange(256, dtype=np.uint8), 3))
_NO_NORMALS = as_read_only(np.zeros(1, np.int16))


@cache
def import_cuda_kernels() -> ModuleType:
    """Import and return `kernels.cuda`. Raise InputError with an install command if CuPy is missing."""
    cache_directory = Path(os.environ.get("CUPY_CACHE_DIR") or "~/.cupy/kernel_cache").expanduser()
    try:
        cache_directory.mkdir(parents=True, exist_ok=True)
    except OSError:  # CuPy creates that directory on import, and fails if it cannot
        os.environ.update(CUPY_CACHE_DIR=tempfile.gettempdir(), CUPY_CACHE_IN_MEMORY="1")
    try:
        from dalideg.kernels import cuda
    except ImportError as error:
        major = (torch.version.cuda or "12").partition(".")[0]
        raise InputError(
            f"the fused engine needs CuPy on a GPU: pip install 'cupy-cuda{major}x==14.2.*', "
            f"or choose device cpu ({str(error).strip().splitlines()[0]})"
        ) from error
    return cuda


def _select_normals(families: frozenset[int]) -> np.ndarray:
    """Return the table of normal quantiles, or a placeholder if none of `families` reads it."""
    return get_normal_quantiles() if layout.GAUSSIAN in families else _NO_NORMALS


def upload_constants(
    levels: np.ndarray, families: frozenset[int], device: torch.device, lookup: np.ndarray | None = None
) -> tuple[torch.Tensor, ...]:
    """Upload the `levels`, `normals` and `lookup` arguments of `cuda.render`. No `lookup` means uint8."""
    return (
        upload(levels, device),
        upload_constant(_select_normals(families), device),
        upload_constant(_IDENTITY_LOOKUP, device) if lookup is None else upload(lookup, device),
    )


def render_on_cpu(
    images: np.ndarray,
    plan: np.ndarray,
    levels: np.ndarray,
    families: frozenset[int],
    out: np.ndarray,
    lookup: np.ndarray | None = None,
    mean_std: np.ndarray = cpu.NO_MEAN_STD,
    *,
    parallel: bool = True,
) -> None:
    """Run `cpu.render` into the flat array `out`. If `parallel`, split a large batch across threads."""
    _, height, width, _ = images.shape
    images = as_read_only(images)
    lookup_bytes = cpu.NO_LOOKUP if lookup is None else lookup.ravel().view(np.uint8)
    constants = (levels, cpu.get_loop_addresses(families), _select_normals(families), lookup_bytes, mean_std)
    scratch_size = cpu.get_scratch_size(families, height, width, levels.shape[1])
    sample_size = math.prod(images.shape[1:])
    task_count = min(len(plan), len(plan) * sample_size // MIN_VALUES_PER_TASK)
    if not parallel or task_count < 2 or (threads := get_thread_count()) < 2:
        cpu.render(images, plan, *constants, out.view(np.uint8), np.empty(scratch_size, np.uint8))
        return
    samples = out[: len(plan) * sample_size].reshape(len(plan), sample_size)

    def render_chunk(chunk: slice) -> None:
        target = samples[chunk].ravel().view(np.uint8)
        cpu.render(images, plan[chunk], *constants, target, np.empty(scratch_size, np.uint8))

    # Several tasks per thread balance the load, since samples differ in cost.
    parallel_for(render_chunk, len(plan), min(task_count, 8 * threads))


def apply_level(images: RaggedBatch, level: np.ndarray, keys: np.ndarray) -> RaggedBatch:
    """Apply a one-row level table to equal-size, consecutive images, as a step of an unfused degradation."""
    height, width = images.sizes[0].tolist()
    plan = np.zeros((len(images), layout.PLAN_COLUMNS), np.int32)
    plan[:, layout.SOURCE] = np.arange(len(images))
    plan[:, layout.OUTSIDE] = plan[:, layout.INSIDE] = layout.DEGRADED
    plan[:, layout.KEY_LOW : layout.KEY_HIGH + 1] = keys.view(np.int32).reshape(-1, 2)
    families = frozenset(level[:, layout.FAMILY].tolist())
    batch = images.flat.reshape(-1, height, width, 3)
    if isinstance(batch, torch.Tensor):
        levels, normal_values, lookup = upload_constants(level, families, batch.device)
        rows = upload(plan, batch.device)
        return RaggedBatch.from_images(
            import_cuda_kernels().render(batch, rows, levels, families, normal_values, lookup)
        )
    out = np.empty(batch.size + cpu.PADDING_BYTES, np.uint8)
    render_on_cpu(batch, plan, level, families, out, parallel=False)  # the caller runs on the thread pool
    return RaggedBatch(out[: batch.size], images.starts, images.sizes)
