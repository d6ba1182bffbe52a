"""Score classifiers at each step of a sweep. Several models share the decoding and the degradation."""

import logging
from collections.abc import Callable, Generator, Iterable, Sequence
from contextlib import closing
from functools import partial
from itertools import groupby
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import nn

from dalideg.base.errors import InputError
from dalideg.base.files import encode_dataframe_csv, encode_json
from dalideg.base.transfer import prefetch_to_device
from dalideg.evaluation.inference import InferenceContext
from dalideg.evaluation.metrics import StepMetrics
from dalideg.evaluation.partial import Scores
from dalideg.evaluation.plan import FGSM, SweepPlan, SweepStep
from dalideg.evaluation.ranking import compute_binary_metrics, describe_binary_scoring
from dalideg.evaluation.samples import Samples, open_image_stream
from dalideg.evaluation.scoring import Scorer
from dalideg.evaluation.settings import SweepSettings
from dalideg.loading.pipeline import BatchPipeline, ResizedBatch, iterate_resized_batches
from dalideg.models.metadata import ModelMetadata
from dalideg.models.output_kinds import OutputKind
from dalideg.runs.examples import write_failures
from dalideg.runs.output_directory import OutputDirectory
from dalideg.runs.sweeps import CORRUPTION_SUMMARY_FILE, CORRUPTIONS_FILE, EXAMPLE_IMAGES_FILE, Sweep
from dalideg.tasks.classify.batch_scorer import BatchScorer, RowRenderer, split_rows
from dalideg.tasks.classify.classifier import Classifier
from dalideg.tasks.classify.execution import configure_execution
from dalideg.tasks.classify.failures import find_failures, save_example_images
from dalideg.tasks.classify.mce import iterate_generated_tables
from dalideg.tasks.classify.recomputation import MIN_CHECKED_COUNT, RecomputationSummary
from dalideg.tasks.classify.scores import (
    CONFIDENCE,
    MARGIN,
    METRICS,
    PREDICTION,
    compute_balanced_accuracy,
    compute_calibration_error,
    compute_roc_auc,
    compute_wilson_interval,
)

logger = logging.getLogger("dalideg")

MAX_BATCHES_PER_GROUP = 16
MAX_GROUP_ROW_COUNT = 1 << 21  # of (image, step) pairs, whose scores stay on the device
MIN_FP16_ROW_COUNT = 2 * MIN_CHECKED_COUNT


class ClassifierScorer(Scorer):
    def __init__(
        self,
        models: Sequence[nn.Module],
        metadata_list: Sequence[ModelMetadata],
        samples: Samples,
        plan: SweepPlan,
        settings: SweepSettings,
        inference: InferenceContext,
    ) -> None:
        self.samples = samples
        self.plan = plan
        self._settings = settings
        self._device = inference.device
        self._classifiers = [
            Classifier(model, metadata, samples.split, settings.classifier, inference)
            for model, metadata in zip(models, metadata_list, strict=True)
        ]
        self._execution = configure_execution(
            self._classifiers, len(samples.split), plan, settings, inference
        )
        self._recomputations: list[RecomputationSummary] = []
        main_metrics = {
            "cosine"
            if classifier.outputs_embeddings
            else "agreement"
            if classifier.output_indices is None
            else "top1"
            for classifier in self._classifiers
        }
        if len(main_metrics) > 1:
            raise InputError(
                f"these models would be scored by {' and '.join(sorted(main_metrics))}; sweep them separately"
            )
        main_metric = main_metrics.pop()
        self.metrics = METRICS if main_metric == "top1" else (main_metric, "loss")
        if settings.classifier.features:
            self.metrics += ("feature_ssim",)
        if FGSM.name in plan.scales:
            self.metrics += ("psnr",)
        self.metrics += {"top1": ("agreement", "confidence"), "agreement": ("confidence",), "cosine": ()}[
            main_metric
        ]
        self._metric = (
            None
            if settings.metric is None
            else StepMetrics(settings.metric, len(plan.steps), inference.device)
        )
        self.can_resume = self._metric is None
        has_two_classes = main_metric == "top1" and len(np.unique(samples.split.labels)) == 2
        self._binary_notes = [
            describe_binary_scoring(classifier.output_names, has_two_classes, settings.task)
            for classifier in self._classifiers
        ]
        # One pass serves every level, so caching the images gains nothing.
        cache = open_image_stream(samples.split, inference.device, settings.samples)
        self._pipelines = [
            BatchPipeline(
                cache,
                crop_config,
                settings.degradation.engine,
                settings.degradation.degrade_at or "resized",
                plan.changes_size,
            )
            for crop_config in dict.fromkeys(metadata.crop_config for metadata in metadata_list)
        ]
        self.bad_files = cache.bad_files

    def get_sweep_metadata(self, model: int) -> dict[str, Any]:
        classifier = self._classifiers[model]
        preprocessing = classifier.metadata.describe_preprocessing()
        classifier_settings = self._settings.classifier
        optional_entries = {
            "class_map": classifier.class_map and dict(classifier.class_map),
            "classes": classifier_settings.classes is not None
            and list(map(str, classifier_settings.classes)),
            "class_order": classifier_settings.class_order == "text" and "text",
            "restrict_classes": classifier_settings.restrict_classes,
            "features": classifier.feature_layer,
            "imagenet_classes": classifier.has_imagenet_classes,
            "scored_by": self.metrics[0] != "top1" and self.metrics[0],
            "output_kind": classifier.output_kind not in (OutputKind.LOGITS, OutputKind.EMBEDDING)
            and classifier.output_kind.value,
            "compile": self._settings.compile,
            "precision": classifier.fp16_forward is not None and "mixed",
            "positive_class": self._settings.task.positive_class,
        }
        return {"preprocessing": preprocessing} | {
            key: value for key, value in optional_entries.items() if value
        }

    def summarize_preprocessing(self, model: int) -> str:
        metadata = self._classifiers[model].metadata
        mean, std = (
            ",".join(f"{value:.3g}" for value in values or ()) for values in (metadata.mean, metadata.std)
        )
        suffixes = {
            "agreement": "; with no labels, scored by agreement with the clean prediction",
            "cosine": "; scored by cosine to the clean embedding",
        }
        suffix = suffixes.get(self.metrics[0], self._binary_notes[model])
        if self._classifiers[model].fp16_forward:
            suffix += "; fp16, with close decisions recomputed in 32 bits"
        return f"{metadata.crop_config.summary()}, mean {mean}, std {std}{suffix}"

    def compute_dataset_metrics(self, model: int, scores: Scores) -> dict[str, np.ndarray]:
        output_indices = self._classifiers[model].output_indices
        if output_indices is None:
            return {}
        labels = output_indices[self.samples.split.labels[scores.ids]]
        steps = list(zip(scores.per_image[model], np.nan_to_num(scores.details[model]), strict=True))
        metrics = {
            "ece": [
                compute_calibration_error(is_correct, details[CONFIDENCE]) for is_correct, details in steps
            ]
        }
        class_counts = np.unique(labels, return_counts=True)[1]
        if class_counts.max() > class_counts.min() + 1:
            metrics["balanced_accuracy"] = [
                compute_balanced_accuracy(is_correct, labels) for is_correct, _ in steps
            ]
        if len(class_counts) == len(self._classifiers[model].output_names) == 2:
            metrics["auc"] = [compute_roc_auc(details[MARGIN], labels == 1) for _, details in steps]
            margins = np.array([details[MARGIN] for _, details in steps])
            output_names = self._classifiers[model].output_names
            metrics |= compute_binary_metrics(margins, labels, output_names, self._settings.task)
        user_metrics = self._metric.compute_columns() if self._metric else {}
        builtin_names = {*metrics, *self.metrics}
        return {name: np.array(values) for name, values in metrics.items()} | {
            name + "_metric" * (name in builtin_names): values for name, values in user_metrics.items()
        }

    def get_predictions(self, model: int, scores: Scores) -> np.ndarray | None:
        return (
            scores.details[model][:, PREDICTION].astype(np.int32) if self.metrics[0] == "agreement" else None
        )

    def add_confidence_intervals(self, table: pd.DataFrame) -> pd.DataFrame:
        main_metric = self.metrics[0]
        if main_metric != "cosine":
            column_index = list(table).index("loss") + 1
            low, high = compute_wilson_interval(table[main_metric].to_numpy(), table["n"].iloc[0])
            table.insert(column_index, f"{main_metric}_low", low)
            table.insert(column_index + 1, f"{main_metric}_high", high)
        return table

    def validation_error(self, model: int, table: pd.DataFrame) -> str | None:
        classifier = self._classifiers[model]
        if classifier.is_mapping_assumed and table["top1_low"].max() <= classifier.chance_accuracy:
            return (
                "does no better than chance, so its outputs may not be the data's classes in sorted order; "
                "check its preprocessing, or set --class_map"
            )
        return None

    def save_artifacts(self, model: int, directory: OutputDirectory, sweep: Sweep, scores: Scores) -> None:
        classifier = self._classifiers[model]
        if not classifier.outputs_embeddings:
            is_correct, details = scores.per_image[model], scores.details[model]
            write_failures(
                directory,
                sweep,
                find_failures(
                    self.plan, self.samples.split, scores.ids, is_correct, details, classifier.output_names
                ),
            )
        if self._settings.pictures:
            save_example_images(
                directory,
                sweep,
                self.plan,
                int(scores.ids[len(scores.ids) // 2]),
                partial(self._render_sample, classifier),
            )
        else:
            directory.remove(EXAMPLE_IMAGES_FILE)
        tables = list(iterate_generated_tables(sweep))
        if tables:
            errors = pd.concat([table.errors.assign(profile=table.summary["profile"]) for table in tables])
            directory.write(CORRUPTIONS_FILE, encode_dataframe_csv(errors))
            directory.write(
                CORRUPTION_SUMMARY_FILE,
                encode_json(tables[0].summary | {"other_profiles": [table.summary for table in tables[1:]]}),
            )

    def _render_sample(
        self, classifier: Classifier, sample_id: int, steps: Sequence[SweepStep]
    ) -> list[np.ndarray]:
        pipeline = next(
            candidate
            for candidate in self._pipelines
            if candidate.crop_config == classifier.metadata.crop_config
        )
        (resized,) = pipeline.iterate_resized([np.array([sample_id])])
        plans = (step.build_plan(resized.ids, int(self._settings.samples.seed)) for step in steps)
        return [torch.as_tensor(pipeline.render(resized, plan, None))[0].cpu().numpy() for plan in plans]

    def get_group_size(self, max_size: int) -> int:
        """Return a multiple of the batch size, so that batches are the same for any number of ranks."""
        batch_size = self._execution.batch_size
        return batch_size * min(
            *(pipeline.get_batches_per_chunk(batch_size) for pipeline in self._pipelines),
            MAX_BATCHES_PER_GROUP,
            -(-MAX_GROUP_ROW_COUNT // (batch_size * len(self.plan.steps))),
            -(-max_size // batch_size),
        )

    def score_groups(
        self, groups: Iterable[np.ndarray], advance: Callable[[int], None]
    ) -> Generator[Scores, None, None]:
        resized_batches = iterate_resized_batches(self._pipelines, groups)
        if not all(pipeline.reads_cache_directly for pipeline in self._pipelines):
            resized_batches = prefetch_to_device(self._device, resized_batches, depth=1)
        with closing(resized_batches):
            for _, group_batches in groupby(resized_batches, lambda per_pipeline: per_pipeline[0].group):
                yield Scores.concatenate(
                    [self._score_batch(per_pipeline, advance) for per_pipeline in group_batches]
                )
        if self._recomputations:
            row_counts, recomputed_counts, bounds, _ = zip(*self._recomputations, strict=True)
            logger.info(
                "Recomputed %.1f%% of the fp16 predictions in 32 bits; the error bound was %.2g to %.2g",
                100 * sum(recomputed_counts) / sum(row_counts),
                min(bounds),
                max(bounds),
            )

    def _score_batch(self, resized_batches: Sequence[ResizedBatch], advance: Callable[[int], None]) -> Scores:
        ids = resized_batches[0].ids
        renderers = {
            pipeline.crop_config: RowRenderer(pipeline, resized, self.plan, int(self._settings.samples.seed))
            for pipeline, resized in zip(self._pipelines, resized_batches, strict=True)
        }
        labels, batch_size = self.samples.split.labels[ids], self._execution.batch_size
        scorers = [
            BatchScorer(
                classifier, renderers[classifier.metadata.crop_config], labels, self.metrics, batch_size
            )
            for classifier in self._classifiers
        ]
        # A batch with fewer rows would have most of them recomputed.
        allows_fp16 = len(ids) * (len(self.plan.steps) - 1) > MIN_FP16_ROW_COUNT
        for rows in self._split_into_chunks(len(ids)):
            for renderer in renderers.values():
                selected = [scorer for scorer in scorers if scorer.renderer is renderer]
                self._score_chunk(rows, renderer, selected, allows_fp16)
            advance(len(rows))
        for scorer in scorers:
            self._recompute_in_32_bits(scorer)
        values, details = (
            torch.stack(tables).cpu() for tables in zip(*map(BatchScorer.get_results, scorers), strict=True)
        )
        main_scores = values[:, :, 0].clone() if self.metrics[0] == "cosine" else values[:, :, 0].bool()
        return Scores(ids, values.sum(3, dtype=torch.float64).numpy(), main_scores.numpy(), details.numpy())

    def _split_into_chunks(self, image_count: int) -> list[np.ndarray]:
        """Return the rows to render together: the clean images, then whole batches or else single steps."""
        if not image_count:
            return []
        batch_size = self._execution.batch_size
        size = -(-image_count // batch_size) * batch_size if self._execution.spans_levels else image_count
        return [
            np.arange(image_count),
            *split_rows(np.arange(image_count, image_count * len(self.plan.steps)), size),
        ]

    def _score_chunk(
        self, rows: np.ndarray, renderer: RowRenderer, scorers: Sequence[BatchScorer], allows_fp16: bool
    ) -> None:
        """Score `rows` with the models that share `renderer`, which degrades them once."""
        step_index = int(rows[0]) // len(renderer.resized.ids)
        step = self.plan.steps[step_index]
        shared_pixels = (
            renderer.render_rows(rows, None) if len(scorers) > 1 and step.name != FGSM.name else None
        )
        for scorer in scorers:
            normalization = scorer.classifier.normalization
            if step.name == FGSM.name:
                outputs = scorer.score_fgsm(rows, int(step.levels[0]))
            else:
                pixels = (
                    renderer.render_rows(rows, normalization)
                    if shared_pixels is None
                    else renderer.pipeline.normalize(shared_pixels, normalization)
                )
                uses_fp16 = allows_fp16 and step_index > 0 and scorer.classifier.fp16_forward is not None
                outputs = scorer.score_rows(rows, pixels, uses_fp16)
            if self._metric:
                self._metric.update(step_index, outputs, scorer.labels)

    def _recompute_in_32_bits(self, scorer: BatchScorer) -> None:
        if summary := scorer.recompute_in_32_bits():
            self._recomputations.append(summary)
            if summary.fallback_reason:
                scorer.classifier.fp16_forward = None
                logger.warning("A model continues in 32 bits, because %s.", summary.fallback_reason)
