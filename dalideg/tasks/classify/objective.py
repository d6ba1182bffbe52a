"""A classifier's objectives: labels with Mixup and CutMix, and distillation from a teacher."""

from dataclasses import dataclass
from typing import Any

import torch
from torch.nn import functional

from dalideg.loading.batches import Batch
from dalideg.runs.settings import OptimizerSettings
from dalideg.tasks.classify.mixing import mix_batch
from dalideg.tasks.classify.teacher import Teacher
from dalideg.training.objective import Objective, StepInputs


@dataclass(kw_only=True)
class ClassificationObjective(Objective):
    settings: OptimizerSettings
    output_count: int

    @property
    def needs_host_generators(self) -> bool:
        return bool(self.settings.mixup or self.settings.cutmix)

    def prepare_step(self, batch: Batch, epoch: int) -> StepInputs:
        inputs = super().prepare_step(batch, epoch)._replace(clean_images=batch.clean)
        if not (self.settings.mixup or self.settings.cutmix):
            return inputs
        targets = inputs.loss_targets
        soft_targets = (
            targets if targets.ndim == 2 else functional.one_hot(targets, self.output_count).float()
        )
        # Stacked along channels, the two views get the same mix.
        views = batch.images if batch.clean is None else torch.cat([batch.images, batch.clean], 1)
        views, soft_targets = mix_batch(
            views, soft_targets, self.settings.mixup or 0, self.settings.cutmix or 0
        )
        if batch.clean is None:
            return StepInputs(views, batch.targets, soft_targets)
        images, clean = (view.contiguous(memory_format=torch.channels_last) for view in views.chunk(2, 1))
        return StepInputs(images, batch.targets, soft_targets, clean)


@dataclass(kw_only=True)
class DistillationObjective(ClassificationObjective):
    """Without labels, the teacher's predictions on the clean views are the labels."""

    teacher: Teacher
    has_labels: bool

    needs_clean_view = True

    def prepare_step(self, batch: Batch, epoch: int) -> StepInputs:
        inputs = self.teacher.add_targets(super().prepare_step(batch, epoch))
        assert inputs.teacher_logits is not None
        if self.has_labels:
            targets = inputs.loss_targets
            return inputs._replace(
                loss_targets=targets
                if targets.ndim == 2
                else functional.one_hot(targets, self.output_count).float()
            )
        return inputs._replace(metric_targets=inputs.teacher_logits[:, : self.output_count].argmax(1))

    def forward(self, model: Any, inputs: StepInputs) -> tuple[torch.Tensor, torch.Tensor]:
        outputs, losses = self.teacher.compute_distillation_loss(model, inputs)
        if self.has_labels:
            losses = losses + self.compute_losses(outputs, inputs.loss_targets)
        return outputs, losses

    def get_test_targets(self, batch: Batch, split_name: str) -> torch.Tensor:
        return (
            batch.targets if self.has_labels else self.teacher.get_cached_logits(batch, split_name).argmax(1)
        )
