"""Render and score one resized batch at every step of a sweep.

A row is one image at one step, numbered step * image_count + image, so a forward pass can span levels.
"""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import nn

from dalideg.base.errors import InputError
from dalideg.base.image_metrics import compute_psnr
from dalideg.base.transfer import upload
from dalideg.engines.pixels import ImageBatch, Normalization, to_channels_last
from dalideg.evaluation.plan import SweepPlan
from dalideg.kernels.ragged import concatenate
from dalideg.loading.pipeline import BatchPipeline, ResizedBatch
from dalideg.models.networks.routed import RoutedModel
from dalideg.tasks.classify import probes
from dalideg.tasks.classify.classifier import Classifier
from dalideg.tasks.classify.recomputation import (
    Decisions,
    RecomputationSummary,
    RecomputedRows,
    recompute_ambiguous_rows,
)
from dalideg.tasks.classify.scores import (
    CONFIDENCE,
    MARGIN,
    METRICS,
    compute_image_metrics,
    compute_prediction_details,
)


def split_rows(rows: np.ndarray, size: int) -> list[np.ndarray]:
    return [rows[start : start + size] for start in range(0, len(rows), size)]


@dataclass(frozen=True)
class RowRenderer:
    pipeline: BatchPipeline
    resized: ResizedBatch
    plan: SweepPlan
    seed: int

    def render_rows(self, rows: np.ndarray, normalization: Normalization | None) -> ImageBatch:
        """Return the pixels of the ascending `rows`."""
        step_indices, image_indices = np.divmod(rows, len(self.resized.ids))
        parts = []
        for step_index in np.unique(step_indices):
            images = self._select_images(image_indices[step_indices == step_index])
            plan = self.plan.steps[step_index].build_plan(images.ids, self.seed)
            parts.append(self.pipeline.render(images, plan, normalization))
        return concatenate(parts)

    def _select_images(self, indices: np.ndarray) -> ResizedBatch:
        batch = self.resized
        if len(indices) == len(batch.ids):
            return batch
        originals = None if batch.originals is None else batch.originals[indices]
        return batch._replace(ids=batch.ids[indices], sources=batch.sources[indices], originals=originals)


class BatchScorer:
    """One model's scores on one resized batch. The first rows to be scored must be the clean images."""

    def __init__(
        self,
        classifier: Classifier,
        renderer: RowRenderer,
        labels: np.ndarray,
        metric_names: Sequence[str],
        batch_size: int,
    ) -> None:
        self.classifier = classifier
        self.renderer = renderer
        self._device = device = renderer.pipeline.device
        self._metric_names = metric_names
        self._batch_size = batch_size
        self._has_labels = classifier.output_indices is not None
        # Without labels, the clean predictions take their role.
        self.labels: Any = (
            None if classifier.output_indices is None else upload(classifier.output_indices[labels], device)
        )
        self._shape = (len(renderer.plan.steps), len(labels))
        row_count = self._shape[0] * self._shape[1]
        detail_count = 0 if classifier.outputs_embeddings else MARGIN + 1
        self._values = torch.full((len(metric_names), row_count), torch.nan, device=device)
        self._details = torch.empty((detail_count, row_count), device=device)
        # The clean embeddings or predictions. For a hardened model, they are the original's.
        self._reference: Any = None
        self._clean_maps: list[torch.Tensor] = []
        self._gradient_signs: torch.Tensor | None = None
        self._fp16_decisions: list[Decisions] = []

    def get_results(self) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the metrics and the details, each as (steps, columns, images)."""
        values, details = (
            table.view(len(table), *self._shape).transpose(0, 1) for table in (self._values, self._details)
        )
        return values, details

    def score_rows(self, rows: np.ndarray, pixels: Any, uses_fp16: bool = False) -> torch.Tensor:
        """Store the scores of `rows`, from their normalized `pixels`. Return the model's outputs."""
        batches = to_channels_last(pixels).split(self._batch_size)
        outputs, metrics = self._run_model(batches, uses_fp16)
        if self._reference is None:
            self._set_reference(outputs, batches, pixels)
        device_rows = upload(rows, self._device)
        image_indices = device_rows % self._shape[1]
        reference = self._reference[image_indices]
        if self.classifier.outputs_embeddings:
            cosine = nn.functional.cosine_similarity(outputs, reference)
            metrics |= {"cosine": cosine, "loss": 1 - cosine}
        else:
            labels, is_multi_label = self.labels[image_indices], self.classifier.is_multi_label
            details = compute_prediction_details(outputs, labels, is_multi_label)
            self._details[:, device_rows] = details
            metrics |= dict(zip(METRICS, compute_image_metrics(outputs, labels, is_multi_label), strict=True))
            metrics |= {"agreement": outputs.argmax(1) == reference, "confidence": details[CONFIDENCE]}
            if uses_fp16:
                decisions = Decisions.from_logits(outputs, labels if self._has_labels else None, reference)
                self._fp16_decisions.append(decisions)
        self._store_metrics(device_rows, metrics)
        return outputs

    def _store_metrics(self, rows: torch.Tensor, metrics: dict[str, torch.Tensor]) -> None:
        for index, name in enumerate(self._metric_names):
            if name in metrics:
                self._values[index, rows] = metrics[name].float()

    def _run_model(
        self, batches: Sequence[torch.Tensor], uses_fp16: bool
    ) -> tuple[torch.Tensor, dict[str, torch.Tensor]]:
        """Return the outputs, and `feature_ssim` if the classifier has a feature layer."""
        classifier = self.classifier
        logits, similarities = [], []
        with ExitStack() as hooks:
            if classifier.feature_layer is not None:
                latest_maps = hooks.enter_context(
                    probes.capture_output(classifier.model.get_submodule(classifier.feature_layer))
                )
            for index, batch in enumerate(batches):
                logits.append(classifier.compute_logits(batch, uses_fp16))
                if classifier.feature_layer is not None:
                    if index == len(self._clean_maps):
                        self._clean_maps.append(latest_maps[0])
                    similarities.append(probes.compute_feature_ssim(latest_maps[0], self._clean_maps[index]))
        return torch.cat(logits).float(), {"feature_ssim": torch.cat(similarities)} if similarities else {}

    def _set_reference(self, outputs: torch.Tensor, batches: Sequence[torch.Tensor], pixels: Any) -> None:
        classifier = self.classifier
        if (
            classifier.outputs_embeddings
            and len(outputs) > 1
            and (outputs == outputs[0]).all()
            and not (pixels == pixels[0]).all()
        ):
            raise InputError("the model gives the same embedding for different images, so it has no score")
        if self.labels is None and isinstance(classifier.model, RoutedModel):
            outputs = torch.cat(list(map(classifier.compute_original_logits, batches)))
        self._reference = outputs if classifier.outputs_embeddings else outputs.argmax(1)
        if self.labels is None and not classifier.outputs_embeddings:
            self.labels = self._reference

    def score_fgsm(self, rows: np.ndarray, epsilon: int) -> torch.Tensor:
        """Score one step's `rows` after an FGSM attack of `epsilon` pixel values. Return the outputs."""
        if self.labels is None:
            raise InputError("fgsm needs a model that outputs classes")
        pipeline, normalization = self.renderer.pipeline, self.classifier.normalization
        clean = self.renderer.render_rows(np.arange(len(rows)), None)
        if self._gradient_signs is None:
            batches = to_channels_last(pipeline.normalize(clean, normalization)).split(self._batch_size)
            pairs = zip(batches, self.labels.split(self._batch_size), strict=True)
            self._gradient_signs = torch.cat(
                [probes.compute_gradient_signs(self.classifier.compute_logits, *pair) for pair in pairs]
            )
        clean_pixels = to_channels_last(clean)
        attacked_pixels = (clean_pixels + epsilon * self._gradient_signs).clamp(0, 255).byte()
        psnr = compute_psnr(attacked_pixels / 255, clean_pixels / 255)
        self._store_metrics(upload(rows, self._device), {"psnr": psnr})
        pixels = attacked_pixels.permute(0, 2, 3, 1).contiguous()
        return self.score_rows(
            rows, pipeline.normalize(pixels if pixels.is_cuda else pixels.numpy(), normalization)
        )

    def recompute_in_32_bits(self) -> RecomputationSummary | None:
        """Replace the ambiguous fp16 scores. Return None if no row was scored in fp16."""
        if not self._fp16_decisions:
            return None
        decisions = Decisions._make(map(torch.cat, zip(*self._fp16_decisions, strict=True)))
        image_count = self._shape[1]
        losses = self._values[self._metric_names.index("loss")]
        fp16_losses = losses.clone()

        def recompute(rows: np.ndarray) -> RecomputedRows:
            errors = []
            for batch_rows in split_rows(rows, self._batch_size):
                pixels = self.renderer.render_rows(batch_rows, self.classifier.normalization)
                logits = self.score_rows(batch_rows, pixels)
                errors.append(
                    decisions.measure_errors(upload(batch_rows - image_count, self._device), logits)
                )
            return RecomputedRows(
                torch.cat(errors).cpu().numpy(),
                (losses - fp16_losses).cpu().numpy()[rows],
                self._values[0].bool().view(self._shape).cpu().numpy(),
            )

        margins = np.concatenate([np.full(image_count, np.inf), decisions.margins.cpu().numpy()])
        generator = np.random.default_rng([self.renderer.seed, int(self.renderer.resized.ids[0])])
        return recompute_ambiguous_rows(
            margins.reshape(self._shape), self.renderer.plan, recompute, generator
        )
