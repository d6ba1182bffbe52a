"""Score detectors or segmenters. Images are degraded at their native size, before the model's preprocessing.

A batch is one image at several steps. It therefore needs no padding, and a prediction does not depend on the
other images or on the number of ranks.
"""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing
from functools import partial
from itertools import batched, groupby
from typing import Any

import numpy as np
import torch
from PIL import Image

from dalideg.base.transfer import prefetch_to_device
from dalideg.data.buffer_sizes import CHUNK_PREFETCH_DEPTH
from dalideg.data.split import Split
from dalideg.engines import create_engine
from dalideg.engines.pixels import to_channels_last
from dalideg.evaluation.bootstrap import BootstrapScorer, get_record_name
from dalideg.evaluation.inference import InferenceContext
from dalideg.evaluation.partial import Scores
from dalideg.evaluation.plan import SweepPlan, SweepStep
from dalideg.evaluation.samples import Samples, open_image_stream
from dalideg.evaluation.settings import SweepSettings
from dalideg.loading.pipeline import add_path_to_errors
from dalideg.runs.examples import MAX_EXAMPLE_SIZE
from dalideg.runs.output_directory import OutputDirectory
from dalideg.runs.sweeps import Sweep
from dalideg.tasks.lost_items import save_lost_items
from dalideg.tasks.spatial_task import Comparison, Evaluator

TYPICAL_INPUT_SIZE = (750, 1000)  # these models enlarge a smaller image to about this size
_TARGETS = "targets"  # takes the place of a step in a record's name


class _ImageScorer:
    """Scores one model on one image. The first prediction must be on the clean image."""

    def __init__(self, evaluator: Evaluator[Any, Any], sample: int) -> None:
        self._evaluator = evaluator
        self._sample = sample
        self._size: tuple[int, ...] = ()
        self.target: Any = None
        self.comparisons: list[Comparison] = []

    def add_images(self, images: torch.Tensor) -> Sequence[Any]:
        """Compare the predictions on `images` with the target, and return them."""
        self._size = self._size or tuple(images.shape[2:])
        predictions = self._evaluator.predict(images, self._size)
        if not self.comparisons:
            self.target = self._evaluator.get_target(self._sample, self._size, predictions[0])
        self.comparisons += [self._evaluator.compare(prediction, self.target) for prediction in predictions]
        return predictions

    def find_lost(self) -> np.ndarray:
        """Return a (steps, items) mask."""
        scores = np.array([comparison.item_scores for comparison in self.comparisons])
        return self._evaluator.find_lost(scores[:1], scores)

    def get_details(self) -> np.ndarray:
        """Return the label and the clean score of each step's most confident lost item, or -1 and 0."""
        clean = self.comparisons[0]
        lost_scores = np.pad(self.find_lost() * clean.item_scores, ((0, 0), (1, 0)))
        labels = np.append(-1, clean.item_labels)[lost_scores.argmax(1)]
        return np.stack([labels, lost_scores.max(1)], 1)

    def get_records(self) -> dict[int | str, np.ndarray]:
        tables: dict[int | str, np.ndarray] = {_TARGETS: self._evaluator.summarize_target(self.target)}
        for step_index, comparison in enumerate(self.comparisons):
            tables[step_index] = comparison.records
        for table in tables.values():
            table["sample"] = self._sample
        return tables


class SpatialScorer(BootstrapScorer):
    def __init__(
        self,
        evaluators: Sequence[Evaluator[Any, Any]],
        samples: Samples,
        encode_target: Callable[[int], bytes] | None,
        plan: SweepPlan,
        settings: SweepSettings,
        inference: InferenceContext,
    ) -> None:
        """`encode_target` returns a sample's annotation for the fingerprint, and is None without labels."""
        super().__init__()
        self.samples = samples
        self.plan = plan
        self._evaluators = evaluators
        self._encode_target = encode_target
        self._settings = settings
        self._inference = inference
        self._images = open_image_stream(samples.split, inference.device, settings.samples)
        self.bad_files = self._images.bad_files
        self._engine = create_engine(settings.degradation.engine)

    def get_sweep_metadata(self, model_index: int) -> dict[str, Any]:
        return self._evaluators[model_index].get_sweep_metadata() | {"is_label_free": not self._encode_target}

    def summarize_preprocessing(self, model_index: int) -> str:
        suffix = "" if self._encode_target else "; with no labels, scored against the clean predictions"
        return self._evaluators[model_index].summarize_preprocessing() + suffix

    def compute_fingerprint(self, split: Split) -> str:
        digest = hashlib.sha256(
            Split.from_source("", split.source).take("", split.rows).fingerprint().encode()
        )
        if self._encode_target:
            for sample in np.flatnonzero(np.isin(self.samples.split.rows, split.rows)).tolist():
                digest.update(self._encode_target(sample))
        return digest.hexdigest()[:32]

    def _render_batches(self, image: Any, sample: int, steps: Sequence[SweepStep]) -> Iterator[torch.Tensor]:
        """Yield `image` at each of `steps`, in uint8 (N, 3, H, W) batches."""
        size = max(tuple(image.shape[:2]), TYPICAL_INPUT_SIZE, key=np.prod)
        seed = int(self._settings.samples.seed)
        for batch_steps in batched(steps, self._inference.select_batch_size(self._settings.batch_size, size)):
            with add_path_to_errors(self.samples.split):
                pixels = [
                    self._engine.render(image[None], step.build_plan(np.array([sample]), seed))
                    for step in batch_steps
                ]
            for _, same_size in groupby(pixels, lambda rendered: rendered.shape):  # a step may downscale
                yield torch.cat(list(map(to_channels_last, same_size))).contiguous()

    def _iterate_batches(self, groups: Iterable[np.ndarray]) -> Generator[tuple[int, int, Any], None, None]:
        """Yield (group, sample, images). A marker without images keeps a group that has no valid file."""
        with closing(self._images.iterate_decoded(groups)) as decoded_batches:
            for decoded in decoded_batches:
                if not len(decoded.ids):
                    yield decoded.group, -1, None
                for sample, image in zip(decoded.ids.tolist(), decoded.images, strict=True):
                    for images in self._render_batches(image, sample, self.plan.steps):
                        yield decoded.group, sample, images

    def score_groups(
        self, groups: Iterable[np.ndarray], advance: Callable[[int], None]
    ) -> Generator[Scores, None, None]:
        batches = prefetch_to_device(
            self._inference.device, self._iterate_batches(groups), CHUNK_PREFETCH_DEPTH
        )
        with closing(batches):
            for _, group_batches in groupby(batches, lambda batch: batch[0]):
                yield self._score_group(
                    (batch[1:] for batch in group_batches if batch[2] is not None), advance
                )

    def _score_group(
        self, batches: Iterable[tuple[int, torch.Tensor]], advance: Callable[[int], None]
    ) -> Scores:
        ids, image_scores, details = [], [], []
        records = defaultdict(list)
        for sample, sample_batches in groupby(batches, lambda batch: batch[0]):
            scorers = [_ImageScorer(evaluator, sample) for evaluator in self._evaluators]
            for _, images in sample_batches:
                for scorer in scorers:
                    scorer.add_images(images)
                advance(len(images))
            ids.append(sample)
            image_scores.append([[entry.image_score for entry in scorer.comparisons] for scorer in scorers])
            details.append([scorer.get_details() for scorer in scorers])
            for model_index, scorer in enumerate(scorers):
                for key, table in scorer.get_records().items():
                    records[model_index, key].append(table)
        shape = len(self._evaluators), len(self.plan.steps)
        keys: list[int | str] = [_TARGETS, *range(shape[1])]
        return Scores(
            np.array(ids, np.int64),
            np.zeros((*shape, 0)),
            np.moveaxis(np.array(image_scores, np.float32).reshape(-1, *shape), 0, -1),
            np.moveaxis(np.array(details, np.float32).reshape(-1, *shape, 2), 0, -1),
            {
                get_record_name(model_index, key): np.concatenate(
                    records[model_index, key] or [np.empty(0, evaluator.record_dtype)]
                )
                for model_index, evaluator in enumerate(self._evaluators)
                for key in keys
            },
        )

    def compute_step_metrics(
        self, model_index: int, step_index: int, scores: Scores, weights: np.ndarray
    ) -> dict[str, np.ndarray]:
        self._evaluators[model_index].label_agreement.check_labels()
        records, target_records = (
            scores.records[get_record_name(model_index, key)].copy() for key in (step_index, _TARGETS)
        )
        for table in (records, target_records):
            table["sample"] = np.searchsorted(scores.ids, table["sample"])
        return self._evaluators[model_index].compute_metrics(records, target_records, weights)

    def save_artifacts(
        self, model_index: int, directory: OutputDirectory, saved: Sweep, scores: Scores
    ) -> None:
        evaluator = self._evaluators[model_index]
        render = partial(self._render_example, evaluator) if self._settings.pictures else None
        save_lost_items(self, model_index, directory, saved, scores, evaluator.get_class_name, render)

    def _render_example(
        self, evaluator: Evaluator[Any, Any], sample: int, steps: Sequence[SweepStep]
    ) -> list[np.ndarray]:
        """Return the image at `steps`, cropped around the first lost item, with the lost items marked."""
        (decoded,) = self._images.iterate_decoded([np.array([sample])])
        scorer = _ImageScorer(evaluator, sample)
        images: list[Image.Image] = []
        predictions: list[Any] = []
        for batch in self._render_batches(decoded.images[0], sample, steps):
            predictions += scorer.add_images(batch)
            images += map(Image.fromarray, batch.permute(0, 2, 3, 1).contiguous().cpu().numpy())
        images = [image.resize(images[0].size, Image.Resampling.NEAREST) for image in images]
        is_lost = scorer.find_lost()
        box = np.tile(images[0].size, 2) / 2
        if is_lost.any():
            lost_scores = is_lost[is_lost.any(1).argmax()] * scorer.comparisons[0].item_scores
            box = evaluator.get_item_box(scorer.target, int(lost_scores.argmax()))
        window = _select_window(box, images[0].size)
        line_width = -(-2 * max(window[2] - window[0], window[3] - window[1]) // MAX_EXAMPLE_SIZE)
        examples = []
        for image, prediction in zip(images, predictions, strict=True):
            evaluator.draw_items(image, prediction, scorer.target, is_lost.any(0), line_width)
            example = image.crop(window)
            example.thumbnail((MAX_EXAMPLE_SIZE, MAX_EXAMPLE_SIZE))
            examples.append(np.asarray(example))
        return examples


def _select_window(box: np.ndarray, size: tuple[int, int]) -> tuple[int, int, int, int]:
    """Return a square around `box`, of at least MAX_EXAMPLE_SIZE, clipped to an image of (W, H) `size`."""
    sides = np.minimum(int(max(1.2 * (box[2:] - box[:2]).max(), MAX_EXAMPLE_SIZE)), size)
    left, top = np.clip((box[:2] + box[2:] - sides) // 2, 0, size - sides).astype(int).tolist()
    return left, top, left + int(sides[0]), top + int(sides[1])
