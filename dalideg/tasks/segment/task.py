"""The semantic segmentation task."""

import hashlib
from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import nn

from dalideg.base.progress import track_progress
from dalideg.base.threads import parallel_map
from dalideg.data.annotations.masks import check_no_unread_masks, find_masked_split, read_mask
from dalideg.data.annotations.paths import check_no_other_options, parse_data_paths
from dalideg.data.decoder import BadFiles
from dalideg.data.readers import open_data
from dalideg.data.split import Split
from dalideg.evaluation.inference import InferenceContext
from dalideg.evaluation.samples import Samples
from dalideg.evaluation.scoring import Scorer
from dalideg.evaluation.settings import SweepSettings
from dalideg.tasks.segment.evaluator import MaskValues, SegmentationEvaluator
from dalideg.tasks.spatial_scorer import SpatialScorer
from dalideg.tasks.spatial_task import SpatialTask


def _scan_masks(split: Split) -> MaskValues:
    """Read every mask, so that a bad file or value is reported before the sweep begins."""
    with track_progress("Reading masks", len(split)) as advance:

        def summarize_mask(sample: int) -> tuple[list[int], bytes]:
            mask = read_mask(split, sample)
            advance(1)
            values = np.flatnonzero(np.bincount(mask.ravel())) if mask.dtype == np.uint8 else np.unique(mask)
            return values.tolist(), hashlib.sha256(mask.tobytes()).digest()

        sample_count = len(split)
        summaries = (
            parallel_map(summarize_mask, sample_count)
            if split.source.is_thread_safe
            else list(map(summarize_mask, range(sample_count)))
        )
    first_samples = {
        value: sample for sample in reversed(range(sample_count)) for value in summaries[sample][0]
    }
    return MaskValues(split, first_samples, [digest for _, digest in summaries])


class Segmentation(SpatialTask):
    name = "segment"
    metric = "miou"
    specific_sweep_settings = (*SpatialTask.specific_sweep_settings, "ignore_index", "output_kind")

    @classmethod
    def build_scorer(
        cls, models: Sequence[nn.Module], data: Any, settings: SweepSettings, inference: InferenceContext
    ) -> Scorer:
        plan = cls.build_sweep_plan(settings)
        unpaired_files = BadFiles(settings.samples.on_bad or "error")
        paths = parse_data_paths(data)
        if paths and (split := find_masked_split(*paths, settings.samples.split, unpaired_files)):
            check_no_other_options(data)
            name = str(paths[0])
        else:
            if paths and paths[0].is_dir() and not settings.classifier.ignore_labels:
                check_no_unread_masks(paths[0])
            dataset = open_data(data, settings.samples.data_root)
            name, split = dataset.name, dataset.split(settings.samples.split)
        has_masks = split.source.has_custom_targets and not settings.classifier.ignore_labels
        masks = _scan_masks(split) if has_masks else None
        mask_text = f"with masks of {len(masks.first_samples):,} values" if masks else "without masks"
        samples = Samples(split, f"Data: {name}; {len(split):,} images, {mask_text}")
        evaluators = [SegmentationEvaluator(model, masks, settings, inference) for model in models]
        scorer = SpatialScorer(
            evaluators, samples, masks.digests.__getitem__ if masks else None, plan, settings, inference
        )
        scorer.bad_files.update(unpaired_files)
        return scorer
