"""Step-by-step rendering, for unfused degradations and for chains on a GPU, where each step is a launch."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from dalideg.base.errors import InputError
from dalideg.base.threads import get_thread_count, parallel_map
from dalideg.base.transfer import upload, upload_indices
from dalideg.degradations.plan import Plan, build_clean_plan
from dalideg.degradations.unfused import UnfusedDegradation, call_image_function, decode_unfused_levels
from dalideg.engines import Engine, composite_degraded
from dalideg.engines.pixels import ImageBatch, Normalization
from dalideg.kernels import layout, rng
from dalideg.kernels.dispatch import import_cuda_kernels
from dalideg.kernels.ragged import RaggedBatch, allocate_bytes_like

# Channel values per call of a batch function. On a CPU, a chunk fits in the cache.
CPU_CHUNK_VALUES = 1 << 20
GPU_CHUNK_VALUES = 1 << 25
_MIXED_SIZES_ERROR = "the degraded images of a batch must have one size; degrade them one at a time"

GroupFunction = Callable[[Any, Any, np.ndarray], ImageBatch]  # (group, its images, their indices)


def render_in_steps(
    engine: Engine, images: ImageBatch, plan: Plan, normalization: Normalization | None
) -> ImageBatch:
    """Apply `plan` one step at a time. `engine` runs the fused steps, the flips, the boxes and the shifts."""
    if plan.is_degradation_only and len(plan.rows):
        degraded = _apply_chains(engine, images, plan)
        return (
            degraded
            if normalization is None
            else engine.render(degraded, build_clean_plan(np.arange(len(degraded))), normalization)
        )
    degraded_plan = plan[np.flatnonzero(plan.uses_fill(layout.DEGRADED))]
    if not len(degraded_plan.rows):
        return composite_degraded(engine, images, images, plan, normalization)
    # JPEG and noise apply to the flipped image. Compositing flips its inputs, so undo the flip after.
    flips = build_clean_plan(np.arange(len(degraded_plan.rows)))
    flips.rows[:, layout.FLIP] = degraded_plan.rows[:, layout.FLIP]
    flipped = engine.render(images, flips[:].set_sources(degraded_plan.rows[:, layout.SOURCE]))
    degraded = _apply_chains(
        engine, flipped, degraded_plan.to_degradation_only().set_sources(np.arange(len(flipped)))
    )
    return composite_degraded(engine, images, engine.render(degraded, flips), plan, normalization)


def _select_images(images: Any, indices: np.ndarray) -> ImageBatch:
    """Return `images[indices]`: `images` itself if that is all of them in order, or a view if possible."""
    first, count = indices.item(0), len(indices)
    if count > 1 and (indices != np.arange(first, first + count)).any():
        return images[upload_indices(images, indices)]
    return images if count == len(images) else images[first : first + count]


def _map_groups(
    images: ImageBatch, groups: np.ndarray, function: GroupFunction, chunk_size: int | None = None
) -> ImageBatch:
    """Call `function(group, images, indices)` for each distinct group, and restore the sample order.

    With `chunk_size`, groups are split into chunks of at most that size, which a CPU processes in parallel.
    """
    if len(groups) == 1:
        return function(groups[0], images, np.arange(1))
    order = np.argsort(groups, kind="stable")
    step = chunk_size or len(groups)
    chunks = [
        indices[start : start + step]
        for indices in np.split(order, np.flatnonzero(np.diff(groups[order])) + 1)
        for start in range(0, len(indices), step)
    ]
    if len(chunks) == 1:
        return function(groups[0], images, order)
    outputs: dict[tuple[int, ...], Any] = {}  # by image shape

    def run_chunk(number: int) -> None:
        indices = chunks[number]
        part: Any = function(groups[indices[0]], _select_images(images, indices), indices)
        shape = (len(groups), *part.shape[1:])
        out = outputs.setdefault(shape, allocate_bytes_like(part, math.prod(shape)).reshape(shape))
        if len(outputs) > 1:
            raise InputError(_MIXED_SIZES_ERROR)
        out[upload_indices(out, indices)] = part

    if chunk_size and isinstance(images, np.ndarray):
        parallel_map(run_chunk, len(chunks))
    else:
        for number in range(len(chunks)):
            run_chunk(number)
    return outputs.popitem()[1]


def _apply_chains(engine: Engine, images: ImageBatch, plan: Plan) -> ImageBatch:
    """Apply each sample's chain, for a plan without flips, boxes or shifts."""
    table = plan.table

    def apply_chain(chain: int, pixels: ImageBatch, indices: np.ndarray) -> ImageBatch:
        chain_plan = plan if len(indices) == len(plan.rows) else plan[indices]
        for index, unfused in enumerate(
            table.unfused_steps[chain] if table.unfused_steps else [None] * plan.step_count
        ):
            if unfused:
                pixels = _apply_unfused_step(unfused, pixels, chain_plan, index)
            elif table.rows[chain_plan.rows[:, layout.LEVEL + index], layout.AMOUNT].any():
                step = Plan(chain_plan.select_step(index).rows, table.fused_only)
                pixels = engine.render(pixels, step.set_sources(np.arange(len(pixels))))
        return pixels

    chains = table.find_chains(plan.rows)
    selected = _select_images(images, plan.rows[:, layout.SOURCE])
    out = _map_groups(selected, chains * bool(table.unfused_steps), apply_chain)
    # The result must not share memory with the input.
    return engine.render(out, build_clean_plan(np.arange(len(out)))) if out is selected else out


def _apply_unfused_step(
    unfused: UnfusedDegradation, images: ImageBatch, plan: Plan, index: int
) -> ImageBatch:
    """Apply step `index` of `plan`, which is the same unfused degradation for every sample."""
    rows = plan.table.rows[plan.rows[:, layout.LEVEL + index]]
    levels = decode_unfused_levels(rows)
    keys = np.ascontiguousarray(plan.rows[:, layout.KEY_LOW : layout.KEY_HIGH + 1]).view(np.uint64)[:, 0]
    keys = rng.fold_in(keys, int(rows[0, layout.STREAM]))
    if unfused.downscales and levels.max() > min(images.shape[1:3]):
        raise InputError(
            f"{unfused.name}'s factor, {levels.max():g}, exceeds the shorter side of the "
            f"{images.shape[2]} x {images.shape[1]} images"
        )
    is_on_cpu = isinstance(images, np.ndarray)

    def run_image_function(_: object, pixels: Any, indices: np.ndarray) -> ImageBatch:
        host = pixels if is_on_cpu else pixels.cpu().numpy()
        ids = indices if plan.ids is None else plan.ids[indices]
        arguments = list(
            zip(host, levels[indices].tolist(), keys[indices].tolist(), ids.tolist(), strict=True)
        )
        out = np.stack(
            parallel_map(lambda position: call_image_function(unfused, *arguments[position]), len(host))
        )
        return out if is_on_cpu else upload(out, pixels.device)

    def run_batch_function(_: object, pixels: Any, indices: np.ndarray) -> ImageBatch:
        assert unfused.batch_function is not None
        out = unfused.batch_function(RaggedBatch.from_images(pixels), levels[indices], keys[indices])
        if unfused.changes_size and (out.sizes != out.sizes[0]).any():
            raise InputError(_MIXED_SIZES_ERROR)
        return out.flat.reshape(-1, *out.sizes[0].tolist(), 3)

    groups = levels if unfused.needs_uniform_level else np.zeros(len(levels))
    if not unfused.batch_function:
        return _map_groups(images, groups, run_image_function)
    image_values = 3 * images.shape[1] * images.shape[2]
    if is_on_cpu:
        chunk_size = min(CPU_CHUNK_VALUES // image_values, -(-len(images) // get_thread_count()))
    else:
        import_cuda_kernels()  # raises an error with installation instructions if CuPy is missing
        chunk_size = GPU_CHUNK_VALUES // image_values
    return _map_groups(images, groups, run_batch_function, max(chunk_size, 1))
