"""The spatter corruption: drops of water or mud."""

from collections.abc import Callable
from typing import Any

import numpy as np

from dalideg.degradations.corruptions.blurs import gaussian_blur
from dalideg.kernels.families.noise.tables import get_normal_quantiles
from dalideg.kernels.ragged import RaggedBatch
from dalideg.kernels.stages import allocate_like, get_array_module, noises, run_stage
from dalideg.kernels.stages import spatter as stages
from dalideg.kernels.stages.constants import MIRROR, REPEAT
from dalideg.kernels.stages.filtering import Taps, apply_filter, pad_images
from dalideg.kernels.stages.spatter import FULL_COVERAGE, MAX_DISTANCE

HYSTERESIS_STEPS = 3  # weak edges are followed this far from a strong one
_BOX_FILTER = Taps.from_matrix(np.full((3, 3), 1 / 9))
_EMBOSS = Taps.from_matrix([[-2, -1, 0], [-1, 1, 1], [0, 1, 2]])


def _run_plane_stage(
    stage: Callable[..., None], source: RaggedBatch, margins: Any = None, **arguments: Any
) -> RaggedBatch:
    """Run `stage` into a new int16 plane, after padding `source` by (vertical, horizontal) `margins`."""
    padded_source = source if margins is None else pad_images(source, margins * 2, REPEAT)
    return run_stage(stage, allocate_like(source, None, 1, "int16"), padded_source, **arguments)


def spatter(
    images: RaggedBatch,
    keys: np.ndarray,
    profile: str,
    mean: float,
    std: float,
    sigma: float,
    threshold: float,
    strength: float,
    is_mud: bool,
) -> RaggedBatch:
    """Threshold smoothed Gaussian noise into a liquid layer, and blend it in as water or mud."""
    liquid = allocate_like(images, None, 1, "int16")
    run_stage(
        noises.fill_normal,
        liquid,
        mean=round(mean * FULL_COVERAGE),
        std=round(std * FULL_COVERAGE),
        table=get_normal_quantiles(),
        keys=keys,
    )
    liquid = gaussian_blur(liquid, keys, profile, sigma)
    liquid = _run_plane_stage(
        stages.threshold_liquid, liquid, cutoff=int(threshold * FULL_COVERAGE) - 1, is_binary=is_mud
    )
    if is_mud:
        coverage = gaussian_blur(liquid, keys, profile, strength)
        return run_stage(
            stages.add_mud, allocate_like(images), images, cutoff=int(0.8 * FULL_COVERAGE) - 1, other=coverage
        )
    xp = get_array_module(images)
    shading = _compute_shading(liquid)
    depths = xp.asarray(shading.flat.clip(0, 255), dtype=xp.int32) * liquid.flat
    max_depths = xp.amax(depths.reshape(len(images), -1), 1)
    other = RaggedBatch(depths, liquid.starts, liquid.sizes, 1)
    return run_stage(
        stages.add_water,
        allocate_like(images),
        images,
        strength_percent=round(100 * strength),
        sample_index=np.arange(len(images)),
        other=other,
        table=max_depths,
    )


def _compute_shading(liquid: RaggedBatch) -> RaggedBatch:
    """Return the distance to the nearest drop edge, histogram-equalized and embossed."""
    edges = _run_plane_stage(
        stages.suppress_non_maxima,
        _run_plane_stage(stages.compute_sobel_gradients, liquid, [1, 1]),
        [1, 1],
        low_threshold=50,
        high_threshold=150,
    )
    for _ in range(HYSTERESIS_STEPS):
        edges = _run_plane_stage(stages.link_edges, edges, [1, 1])
    distances = _run_plane_stage(
        stages.compute_edge_distances,
        _run_plane_stage(stages.compute_column_distances, edges, [MAX_DISTANCE, 0]),
        [0, MAX_DISTANCE],
    )
    embossed = apply_filter(
        _equalize_histogram(
            apply_filter(distances, _BOX_FILTER, MIRROR, round_to_nearest=False, gain=1 / 64)
        ),
        _EMBOSS,
        MIRROR,
    )
    embossed.flat[:] = embossed.flat.clip(0, 255)
    return apply_filter(embossed, _BOX_FILTER, MIRROR)


def _equalize_histogram(plane: RaggedBatch) -> RaggedBatch:
    """Equalize each plane's histogram, as OpenCV's equalizeHist does."""
    xp = get_array_module(plane)
    values = plane.flat.reshape(len(plane), -1)
    counts = xp.stack([(values <= value).sum(1, dtype=xp.int32) for value in range(MAX_DISTANCE + 1)], 1)
    lowest = xp.amin(xp.where(counts > 0, counts, counts[:, -1:]), 1)[:, None]
    span = xp.asarray(counts[:, -1:] - lowest, dtype=xp.int64).clip(1, None)
    table = (xp.asarray(counts - lowest, dtype=xp.int64) * 510 + span) // (2 * span)
    starts = (MAX_DISTANCE + 1) * np.arange(len(plane))
    return _run_plane_stage(
        stages.apply_lookup_table, plane, table_offset=starts, table=xp.asarray(table, dtype=xp.int32)
    )
