"""Engines apply a plan to a batch. They are independent of training methods and of their consumers."""

from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np

from dalideg.base.errors import check_name
from dalideg.base.transfer import upload_indices
from dalideg.degradations.plan import Plan, build_clean_plan
from dalideg.engines.pixels import ImageBatch, Normalization
from dalideg.kernels.layout import CLEAN, DEGRADED


class Engine(Protocol):
    def render(
        self, images: ImageBatch, plan: Plan, normalization: Normalization | None = None
    ) -> ImageBatch:
        """Return one (H, W, 3) image per row of `plan`, on the device of `images`.

        The result is uint8, with the array type of `images`, unless a normalization is given. It is then a
        floating-point tensor.
        """
        ...

    def render_each(self, images: Sequence[ImageBatch], plan: Plan) -> list[ImageBatch]:
        """Apply one row of `plan` to each of a sequence of uint8 (H, W, 3) images of any sizes."""
        ...


def composite_degraded(
    engine: Engine, clean: ImageBatch, degraded: ImageBatch, plan: Plan, normalization: Normalization | None
) -> ImageBatch:
    """Apply `plan` with precomputed `degraded` images: one per row that uses the DEGRADED fill, in order."""
    degraded_indices = np.flatnonzero(plan.uses_fill(DEGRADED))
    merged: Any = engine.render(clean, plan.to_fill_mask(CLEAN))
    if len(degraded_indices):
        merged[upload_indices(merged, degraded_indices)] |= engine.render(
            degraded,
            plan[degraded_indices].to_fill_mask(DEGRADED).set_sources(np.arange(len(degraded_indices))),
        )
    return (
        merged
        if normalization is None
        else engine.render(merged, build_clean_plan(np.arange(len(merged))), normalization)
    )


def create_engine(name: str) -> Engine:
    """Return a new "fused" or "dali" engine. Only the requested engine is imported."""
    check_name("engine", name, ("fused", "dali"))
    if name == "dali":
        from dalideg.engines.dali.engine import DaliEngine

        return DaliEngine()
    from dalideg.engines.fused import FusedEngine

    return FusedEngine()
