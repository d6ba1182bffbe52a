"""Score any model with a user-defined metric, at native image sizes, with targets of any structure."""

from collections.abc import Callable, Generator, Iterable
from contextlib import closing
from itertools import groupby
from numbers import Number
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import nn
from torch.utils import _pytree as pytree

from dalideg.base.errors import InputError
from dalideg.base.precision import PRECISIONS
from dalideg.data.decoder import DecodedBatch
from dalideg.engines import create_engine
from dalideg.engines.pixels import Normalization, to_channels_last
from dalideg.evaluation.inference import InferenceContext
from dalideg.evaluation.metrics import StepMetrics
from dalideg.evaluation.partial import Scores
from dalideg.evaluation.plan import FGSM, SweepPlan
from dalideg.evaluation.samples import Samples, open_image_stream
from dalideg.evaluation.scoring import Scorer
from dalideg.evaluation.settings import SweepSettings
from dalideg.kernels.ragged import RaggedBatch
from dalideg.loading.pipeline import add_path_to_errors
from dalideg.models.outputs import get_main_output
from dalideg.models.published import get_trusted_metadata

NATIVE_SIZE_CROP = "own"  # the value of `crop` that disables resizing
MAX_BATCH_PIXELS = 1 << 21


class MetricScorer(Scorer):
    metrics = ()
    can_resume = False

    def __init__(
        self,
        model: nn.Module,
        samples: Samples,
        plan: SweepPlan,
        settings: SweepSettings,
        inference: InferenceContext,
    ) -> None:
        plan.check_keeps_size()
        overrides = settings.classifier
        if (
            FGSM.name in plan.scales
            or overrides.features
            or settings.samples.image_size
            or settings.compile
            or settings.samples.crop not in (None, NATIVE_SIZE_CROP)
        ):
            raise InputError(
                "these targets are not classes, so images keep their native size; "
                "image_size, crop, fgsm, features and compile do not apply"
            )
        if (overrides.mean is None) != (overrides.std is None):
            raise InputError("set both mean and std, or neither")
        source: Any = get_trusted_metadata(model) if overrides.mean is None else overrides
        mean, std = (
            tuple(np.ravel(values))
            for values in ((0, 1) if source.mean is None else (source.mean, source.std))
        )
        self._normalization = Normalization(mean, std, PRECISIONS[inference.precision])
        self.samples = samples
        self.plan = plan
        self._model = model
        self._settings = settings
        self._inference = inference
        self._images = open_image_stream(samples.split, inference.device, settings.samples)
        self.bad_files = self._images.bad_files
        self._engine = create_engine(settings.degradation.engine)
        self._metric = StepMetrics(settings.metric, len(plan.steps), inference.device)

    def get_sweep_metadata(self, model: int) -> dict[str, Any]:
        preprocessing = {
            "mean": list(self._normalization.mean),
            "std": list(self._normalization.std),
            "crop": NATIVE_SIZE_CROP,
        }
        return {
            "preprocessing": preprocessing,
            "degrade_at": "native",
            "metric": self._metric.description,
            "lower_is_better": self._metric.lower_is_better,
        }

    def summarize_preprocessing(self, model: int) -> str:
        return "images at their native sizes"

    def compute_dataset_metrics(self, model: int, scores: Scores) -> dict[str, np.ndarray]:
        return self._metric.compute_columns()

    def score_groups(
        self, groups: Iterable[np.ndarray], advance: Callable[[int], None]
    ) -> Generator[Scores, None, None]:
        """Update the metric. The yielded `Scores` have only ids; see `compute_dataset_metrics`."""
        step_count = len(self.plan.steps)
        with closing(self._images.iterate_decoded(groups)) as decoded_batches:
            for _, group_batches in groupby(decoded_batches, lambda decoded: decoded.group):
                ids = np.concatenate([self._update_metric(decoded, advance) for decoded in group_batches])
                yield Scores(
                    ids,
                    np.zeros((1, step_count, 0)),
                    np.zeros((1, 0, len(ids))),
                    np.zeros((1, step_count, 0, len(ids))),
                )

    def _update_metric(self, decoded: DecodedBatch, advance: Callable[[int], None]) -> np.ndarray:
        """Update the metric at every step, in batches of equally sized images. Return the sample ids."""
        sizes = decoded.sizes.tolist()
        for (height, width), same_size_indices in groupby(range(len(sizes)), sizes.__getitem__):
            indices = np.array(list(same_size_indices))
            batch_size = min(
                self._inference.select_batch_size(self._settings.batch_size, (height, width)),
                max(MAX_BATCH_PIXELS // (height * width), 1),
            )
            for batch_indices in np.split(indices, range(batch_size, len(indices), batch_size)):
                ids = decoded.ids[batch_indices]
                clean = RaggedBatch.from_images(list(decoded.images[batch_indices])).flat.reshape(
                    -1, height, width, 3
                )
                targets = self._collate_targets(ids)
                for step_index, step in enumerate(self.plan.steps):
                    with add_path_to_errors(self.samples.split):
                        pixels = self._engine.render(
                            clean, step.build_plan(ids, int(self._settings.samples.seed)), self._normalization
                        )
                    outputs = get_main_output(self._model(to_channels_last(pixels).contiguous()))
                    self._metric.update(
                        step_index, outputs, pytree.tree_map_only(torch.Tensor, torch.clone, targets)
                    )
                    advance(len(ids))
        return decoded.ids

    def _collate_targets(self, ids: np.ndarray) -> Any:
        """Stack numbers, arrays or masks. Return other targets as a list, with their arrays as tensors."""
        split = self.samples.split
        device = self._images.device
        if split.has_labels:
            return torch.tensor(split.labels[ids], device=device)

        def convert_to_tensor(value: Any) -> torch.Tensor:
            return torch.as_tensor(
                np.array(value) if isinstance(value, Image.Image | np.ndarray) else value, device=device
            )

        array_types = (torch.Tensor, np.ndarray, Image.Image)
        targets = [split.source.target(row) for row in split.rows[ids].tolist()]
        if targets[0] is None:
            return None
        if isinstance(targets[0], (*array_types, Number)):
            return torch.stack(list(map(convert_to_tensor, targets)))
        return pytree.tree_map_only(array_types, convert_to_tensor, targets)
