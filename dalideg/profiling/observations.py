"""Render production images and replayed reference images at a model's size, and record what it sees."""

from collections import defaultdict
from collections.abc import Mapping
from contextlib import closing
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch

from dalideg.base.errors import InputError
from dalideg.base.progress import track_progress
from dalideg.degradations.mixtures import Chain
from dalideg.degradations.replay import define_replay
from dalideg.engines.pixels import ImageBatch, to_channels_last
from dalideg.evaluation.plan import SweepStep
from dalideg.loading.cache import ImageCache
from dalideg.loading.crop_config import ResizeCropConfig
from dalideg.loading.pipeline import BatchPipeline
from dalideg.profiling.features import compute_block_magnitudes, compute_tile_features, convert_to_planes
from dalideg.profiling.tiles import align_tiles, get_tile_count, sample_tiles
from dalideg.tasks.classify.classifier import Classifier

EXAMPLE_COUNT = 6
_APPEARANCE_BATCH_SIZE = 16


class Observations(NamedTuple):
    """The results of one set of images under one condition."""

    ids: np.ndarray
    appearance: np.ndarray  # (images, features)
    logits: np.ndarray  # (images, outputs), with no outputs if there is no model
    examples: np.ndarray  # the pixels of the first EXAMPLE_COUNT images


class Observer(NamedTuple):
    crop_config: ResizeCropConfig
    classifier: Classifier | None
    batch_size: int
    seed: int

    def observe(
        self, images: ImageCache, ids: np.ndarray, conditions: Mapping[str, pd.DataFrame | None], title: str
    ) -> dict[str, Observations]:
        """Observe the samples `ids` under each condition: a table of levels to replay, or None for clean."""
        steps = {
            name: SweepStep("")
            if levels is None
            else SweepStep(name, (1,), Chain((define_replay("profile:replay", levels),)))
            for name, levels in conditions.items()
        }
        changes_size = any(step.chain for step in steps.values())
        pipeline = BatchPipeline(images, self.crop_config, "fused", changes_size=changes_size)
        groups = np.split(ids, range(self.batch_size, len(ids), self.batch_size))
        parts: dict[str, list[Observations]] = defaultdict(list)
        with (
            track_progress(title, len(ids) * len(steps), advice="Use --limit for fewer images") as advance,
            closing(pipeline.iterate_resized(groups)) as batches,
        ):
            for batch in batches:
                for name, step in steps.items() if len(batch.ids) else ():
                    pixels = pipeline.render(batch, step.build_plan(batch.ids, self.seed), None)
                    example_count = max(EXAMPLE_COUNT - sum(len(part.examples) for part in parts[name]), 0)
                    examples = torch.as_tensor(pixels)[:example_count].cpu().numpy().copy()
                    logits = self._compute_logits(pipeline, pixels)
                    parts[name].append(Observations(batch.ids, _compute_appearance(pixels), logits, examples))
                    advance(len(batch.ids))
        images.split.check_has_valid_images(len(parts))
        return {
            name: Observations(*map(np.concatenate, zip(*batch_parts, strict=True)))
            for name, batch_parts in parts.items()
        }

    def _compute_logits(self, pipeline: BatchPipeline, pixels: ImageBatch) -> np.ndarray:
        if self.classifier is None:
            return np.empty((len(pixels), 0))
        inputs = to_channels_last(pipeline.normalize(pixels, self.classifier.normalization))
        logits = self.classifier.compute_logits(inputs).float()
        if not logits.amax(1).isfinite().all():
            raise InputError("the model's outputs are not finite; if it ran in 16 bits, try --precision 32")
        return logits.cpu().numpy()


def _compute_appearance(pixels: ImageBatch) -> np.ndarray:
    """Return the mean of each image's tile features."""
    tile_count = get_tile_count(np.array([pixels.shape[1:3]]))
    means = []
    for batch in torch.as_tensor(pixels).split(_APPEARANCE_BATCH_SIZE):
        with torch.autocast(batch.device.type, enabled=False):
            planes = convert_to_planes(align_tiles(sample_tiles(batch, tile_count)))
            means.append(compute_tile_features(planes, compute_block_magnitudes(planes[0])).mean(1))
    return torch.cat(means).cpu().numpy()
