"""The DALI engine: a plan as one graph of built-in DALI operators, on a CPU or a GPU."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from dalideg.base.transfer import upload_indices
from dalideg.degradations.plan import Plan
from dalideg.engines.dali import degradations, operators
from dalideg.engines.dali.runner import MAX_BATCH_SIZE, PipelineRunner, convert_to_pixels, create_source
from dalideg.engines.pixels import ImageBatch, Normalization, get_device, get_image_sizes
from dalideg.engines.steps import render_in_steps
from dalideg.kernels import layout
from dalideg.kernels.ragged import concatenate


def build_graph(
    step_operators: degradations.StepOperators,
    has_geometry: bool,
    normalization: Normalization | None,
    backend: str,
) -> Any:
    """Build the graph. `has_geometry` is whether the plan has flips, boxes or shifts."""
    nodes = [
        create_source(f"parameter{index}") for index in range(degradations.count_parameters(step_operators))
    ]
    degradation = partial(degradations.apply_steps, step_operators=step_operators, nodes=nodes)
    images = create_source("images", backend, "HWC")
    images = (
        operators.apply_plan(images, create_source("geometry"), degradation)
        if has_geometry
        else degradation(images)
    )
    return (
        images
        if normalization is None
        else operators.normalize_images(images, normalization.mean, normalization.std)
    )


class DaliEngine:
    def __init__(self) -> None:
        self._runners: dict[object, PipelineRunner] = {}

    def render(
        self, images: ImageBatch, plan: Plan, normalization: Normalization | None = None
    ) -> ImageBatch:
        if plan.table.unfused_steps:
            return render_in_steps(self, images, plan, normalization)
        # DALI ingests one array much faster than a list of small arrays, and gathering costs one copy.
        sources = plan.rows[:, layout.SOURCE]
        in_order = len(sources) == len(images) and (np.diff(sources) == 1).all()
        batch = images if in_order else images[upload_indices(images, sources)]
        sizes = np.broadcast_to(images.shape[1:3], (len(sources), 2))
        parts = [
            convert_to_pixels(part.as_tensor())
            for part in self._run_batches(batch, sizes, plan, normalization)
        ]
        out = concatenate(parts or [images[:0]])
        return out if normalization is None else torch.as_tensor(out).to(normalization.dtype)

    def render_each(self, images: Sequence[ImageBatch], plan: Plan) -> list[ImageBatch]:
        if plan.table.unfused_steps:
            return [
                self.render(image[None], plan[[index]].set_sources(0))[0]
                for index, image in enumerate(images)
            ]
        return [
            convert_to_pixels(image)
            for part in self._run_batches(list(images), get_image_sizes(images), plan, None)
            for image in part
        ]

    def _run_batches(
        self, images: Any, sizes: np.ndarray, plan: Plan, normalization: Normalization | None
    ) -> Iterator[Any]:
        """Yield the pipeline's output for each batch of up to MAX_BATCH_SIZE images."""
        step_operators = (
            degradations.get_step_operators(plan.table) if plan.uses_fill(layout.DEGRADED).any() else ()
        )
        has_geometry = not plan.is_degradation_only
        for start in range(0, len(sizes), MAX_BATCH_SIZE):
            part = slice(start, start + MAX_BATCH_SIZE)
            key = (step_operators, has_geometry, normalization, get_device(images[0]))
            if key not in self._runners:
                self._runners[key] = PipelineRunner(
                    partial(build_graph, step_operators, has_geometry, normalization), key[-1]
                )
            inputs = {"images": images[part]}
            if has_geometry:
                inputs["geometry"] = operators.build_geometries(plan[part], sizes[part])
            for index, batch in enumerate(
                degradations.iterate_parameters(plan[part], sizes[part]) if step_operators else ()
            ):
                inputs[f"parameter{index}"] = batch
            yield self._runners[key](**inputs)
