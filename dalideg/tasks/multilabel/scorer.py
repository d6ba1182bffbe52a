"""Score multi-label classifiers at each step of a sweep, with each model's resize and crop."""

from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import nn

from dalideg.base.errors import InputError
from dalideg.base.precision import PRECISIONS
from dalideg.base.transfer import prefetch_to_device, upload
from dalideg.data.annotations.label_sets import hash_label_sets, read_label_matrix
from dalideg.data.split import Split
from dalideg.engines.pixels import Normalization, to_channels_last
from dalideg.evaluation.bootstrap import BootstrapScorer, average_defined, get_record_name
from dalideg.evaluation.inference import InferenceContext
from dalideg.evaluation.partial import Scores
from dalideg.evaluation.plan import SweepPlan, SweepStep
from dalideg.evaluation.ranking import compute_average_precisions
from dalideg.evaluation.samples import Samples, open_image_stream
from dalideg.evaluation.settings import SweepSettings
from dalideg.loading.pipeline import BatchPipeline, ResizedBatch, iterate_resized_batches
from dalideg.models.metadata import ModelMetadata
from dalideg.models.output_kinds import OutputKind, check_deterministic, convert_to_logits, detect_output_kind
from dalideg.models.placement import count_outputs
from dalideg.runs.output_directory import OutputDirectory
from dalideg.runs.sweeps import Sweep
from dalideg.tasks.classify.classes import get_output_class_names, match_classes_to_outputs, read_class_map
from dalideg.tasks.classify.sweep_setup import resolve_metadata
from dalideg.tasks.lost_items import save_lost_items


def compute_image_losses(logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    """Return each image's binary cross-entropy, summed over the classes."""
    return nn.functional.binary_cross_entropy_with_logits(
        logits.float(), targets.float(), reduction="none"
    ).sum(-1)


def compute_image_f1(logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    """Return each image's F1 at probability 0.5. An image with no label and no prediction scores 1."""
    is_predicted, is_true = logits > 0, targets > 0.5
    totals = is_predicted.sum(-1) + is_true.sum(-1)
    return torch.where(totals > 0, 2 * (is_predicted & is_true).sum(-1) / totals, 1.0)


class _MultiLabelClassifier:
    """A model, with the outputs that are scored and their targets."""

    def __init__(
        self,
        model: nn.Module,
        metadata: ModelMetadata,
        split: Split,
        label_matrix: np.ndarray | None,
        settings: SweepSettings,
        inference: InferenceContext,
    ) -> None:
        self.model = model
        self.metadata = metadata
        self.normalization = Normalization(
            tuple(metadata.mean or ()), tuple(metadata.std or ()), PRECISIONS[inference.precision]
        )
        if metadata.embedding:
            raise InputError("the model outputs embeddings; for CLIP or SigLIP, add a prompt")
        dummy_input = inference.set_up_model(model, (3, *metadata.crop_config.size))
        self._output_count = count_outputs(model, dummy_input)
        check_deterministic(model, dummy_input)
        kind = detect_output_kind(model, dummy_input, metadata.output_kind)
        has_logits = kind in (OutputKind.LOGITS, OutputKind.MULTI_LABEL_LOGITS)
        self.output_kind = (
            OutputKind.MULTI_LABEL_LOGITS if has_logits else OutputKind.MULTI_LABEL_PROBABILITIES
        )
        self.class_map: Any = settings.classifier.class_map
        if not isinstance(self.class_map, Mapping | None):
            self.class_map = read_class_map(Path(self.class_map).expanduser())
        self.is_mapping_assumed = False
        self.targets: np.ndarray | None = None  # boolean (samples, scored outputs)
        outputs = np.arange(self._output_count)
        self.class_names = [
            *get_output_class_names(metadata),
            *map(str, outputs[len(get_output_class_names(metadata)) :]),
        ]
        if label_matrix is not None:
            outputs = self._match_classes(split, label_matrix)
        self._scored_outputs = upload(outputs, inference.device)
        self.class_count = len(outputs)

    def _match_classes(self, split: Split, label_matrix: np.ndarray) -> np.ndarray:
        """Set the targets, and return the outputs that the data's classes map to."""
        present_classes = np.flatnonzero(label_matrix.any(0))
        if not len(present_classes):
            raise InputError(f"no image of the {split.name} split has a label, so mAP is undefined")
        output_indices, self.is_mapping_assumed = match_classes_to_outputs(
            replace(split, labels=present_classes),
            self._output_count,
            self.metadata.label_names,
            self.class_map,
            self.metadata.num_classes == self._output_count,
        )
        outputs = np.unique(output_indices[output_indices >= 0])
        self.targets = np.column_stack(
            [label_matrix[:, output_indices == output].any(1) for output in outputs]
        )
        self.class_names = [split.classes[np.argmax(output_indices == output)] for output in outputs]
        return outputs

    def compute_logits(self, pixels: Any, batch_size: int) -> torch.Tensor:
        batches = to_channels_last(pixels).split(batch_size)
        logits = torch.cat([convert_to_logits(self.model(batch), self.output_kind) for batch in batches])
        return logits[:, -self._output_count :].to(self._scored_outputs.device)[:, self._scored_outputs]

    def get_targets(self, ids: np.ndarray, clean_logits: np.ndarray) -> np.ndarray:
        return clean_logits > 0 if self.targets is None else self.targets[ids]


class MultiLabelScorer(BootstrapScorer):
    def __init__(
        self,
        models: Sequence[nn.Module],
        samples: Samples,
        plan: SweepPlan,
        settings: SweepSettings,
        inference: InferenceContext,
    ) -> None:
        super().__init__()
        split = samples.split
        self.samples = samples
        self.plan = plan
        self._settings = settings
        self._device = inference.device
        label_matrix = None if settings.classifier.ignore_labels else read_label_matrix(split)
        self._has_labels = label_matrix is not None
        metadata_list = resolve_metadata(models, split, settings)
        self._classifiers = [
            _MultiLabelClassifier(model, metadata, split, label_matrix, settings, inference)
            for model, metadata in zip(models, metadata_list, strict=True)
        ]
        self._batch_size = min(
            inference.select_batch_size(settings.batch_size, metadata.crop_config.size)
            for metadata in metadata_list
        )
        cache = open_image_stream(split, inference.device, settings.samples)
        self.bad_files = cache.bad_files
        degradation = settings.degradation
        self._pipelines = [
            BatchPipeline(
                cache,
                metadata.crop_config,
                degradation.engine,
                degradation.degrade_at or "resized",
                plan.changes_size,
            )
            for metadata in metadata_list
        ]

    def get_sweep_metadata(self, model_index: int) -> dict[str, Any]:
        classifier = self._classifiers[model_index]
        classes = self._settings.classifier.classes
        return {
            "preprocessing": classifier.metadata.describe_preprocessing(),
            "class_map": classifier.class_map and dict(classifier.class_map),
            "output_kind": classifier.output_kind.value,
            "is_label_free": not self._has_labels,
        } | ({"classes": list(map(str, classes))} if classes is not None else {})

    def summarize_preprocessing(self, model_index: int) -> str:
        classifier = self._classifiers[model_index]
        reference = (
            f"{classifier.class_count:,} classes"
            if self._has_labels
            else "with no labels, against the clean predictions"
        )
        return f"{classifier.metadata.crop_config.summary()}; multi-label, {reference}"

    def compute_fingerprint(self, split: Split) -> str:
        return split.fingerprint() + (hash_label_sets(split) if self._has_labels else "")

    def get_group_size(self, shard_size: int) -> int:
        return self._batch_size * min(4, -(-shard_size // self._batch_size))

    def score_groups(
        self, groups: Iterable[np.ndarray], advance: Callable[[int], None]
    ) -> Generator[Scores, None, None]:
        with closing(
            prefetch_to_device(self._device, iterate_resized_batches(self._pipelines, groups), 1)
        ) as batches:
            for _, group_batches in groupby(batches, lambda per_model: per_model[0].group):
                yield Scores.concatenate(
                    [self._score_batch(per_model, advance) for per_model in group_batches]
                )

    def _score_batch(self, resized_batches: Sequence[ResizedBatch], advance: Callable[[int], None]) -> Scores:
        ids = resized_batches[0].ids
        steps = self.plan.steps
        logits = [
            torch.zeros((len(steps), len(ids), classifier.class_count), device=self._device)
            for classifier in self._classifiers
        ]
        for step_index, step in enumerate(steps if len(ids) else ()):
            for index, classifier in enumerate(self._classifiers):
                plan = step.build_plan(ids, int(self._settings.samples.seed))
                pixels = self._pipelines[index].render(resized_batches[index], plan, classifier.normalization)
                logits[index][step_index] = classifier.compute_logits(pixels, self._batch_size)
            advance(len(ids))
        image_scores, details = [], []
        records: dict[str, np.ndarray] = {}
        for index, classifier in enumerate(self._classifiers):
            values = logits[index].cpu()
            if not values.isfinite().all():
                raise InputError(
                    "the model's outputs are not finite; if it ran in 16 bits, try --precision 32"
                )
            targets = torch.from_numpy(classifier.get_targets(ids, values[0].numpy()))
            lost_scores, lost_labels = (
                (targets & (values[0] > 0) & (values <= 0)) * values[0].sigmoid()
            ).max(2)
            image_scores.append(compute_image_f1(values, targets).numpy())
            details.append(
                torch.stack([torch.where(lost_scores > 0, lost_labels, -1), lost_scores], 1).numpy()
            )
            records |= {
                get_record_name(index, step_index): rows for step_index, rows in enumerate(values.numpy())
            }
        return Scores(
            ids, np.zeros((len(logits), len(steps), 0)), np.array(image_scores), np.array(details), records
        )

    def compute_step_metrics(
        self, model_index: int, step_index: int, scores: Scores, weights: np.ndarray
    ) -> dict[str, np.ndarray]:
        clean_logits, logits = (
            scores.records[get_record_name(model_index, index)] for index in (0, step_index)
        )
        targets = self._classifiers[model_index].get_targets(scores.ids, clean_logits)
        if not targets.any():
            cause = "has a label" if self._has_labels else "has a clean probability above 0.5"
            raise InputError(f"no scored image {cause}, so mAP is undefined")
        if targets.all() and not self._has_labels:
            raise InputError("every clean probability is above 0.5, so mAP would always be 1; add labels")
        precisions = [
            compute_average_precisions(logits[:, label], targets[:, label], weights)
            for label in np.flatnonzero(targets.any(0))
        ]
        return {
            "map": average_defined(np.array(precisions)),
            "f1": scores.per_image[model_index, step_index].mean(dtype=float),
            "loss": compute_image_losses(torch.from_numpy(logits), torch.from_numpy(targets))
            .double()
            .mean()
            .numpy(),
        }

    def validation_error(self, model_index: int, table: pd.DataFrame) -> str | None:
        classifier = self._classifiers[model_index]
        if classifier.is_mapping_assumed and classifier.targets is not None:
            prevalences = classifier.targets.mean(0)
            if table["map_low"].max() <= prevalences[prevalences > 0].mean() < 1:
                return (
                    "does no better than chance, so its outputs may not be the data's classes in order; "
                    "check its preprocessing, or set --classes"
                )
        return None

    def save_artifacts(
        self, model_index: int, directory: OutputDirectory, saved: Sweep, scores: Scores
    ) -> None:
        render = (
            partial(self._render_example, self._pipelines[model_index]) if self._settings.pictures else None
        )
        save_lost_items(
            self,
            model_index,
            directory,
            saved,
            scores,
            self._classifiers[model_index].class_names.__getitem__,
            render,
        )

    def _render_example(
        self, pipeline: BatchPipeline, sample: int, steps: Sequence[SweepStep]
    ) -> list[np.ndarray]:
        (resized,) = pipeline.iterate_resized([np.array([sample])])
        plans = (step.build_plan(resized.ids, int(self._settings.samples.seed)) for step in steps)
        return [torch.as_tensor(pipeline.render(resized, plan, None))[0].cpu().numpy() for plan in plans]
