"""Hardening's loss, and its choice of the router's threshold and the expert's blend."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from dalideg.base.precision import autocast
from dalideg.base.progress import track_progress
from dalideg.loading.batches import Batch
from dalideg.loading.loader import Loader
from dalideg.models.networks.routed import RoutedModel
from dalideg.runs.run_directory import copy_state_dict_to_cpu
from dalideg.tasks.classify.teacher import Teacher
from dalideg.training.objective import Objective, StepInputs, Weights

BLENDS = (0, 0.6, 0.8, 1)  # fractions of the expert's change to the weights; a tie goes to the smaller
MAX_CLEAN_ROUTING_RATE = 0.01


def compute_router_threshold(clean_logits: torch.Tensor) -> float:
    """Return the least logit, 0 or more, that a new clean image exceeds at MAX_CLEAN_ROUTING_RATE at most.

    With too few images to show that rate, it is their largest logit.
    """
    rank = min(math.ceil((len(clean_logits) + 1) * (1 - MAX_CLEAN_ROUTING_RATE)), len(clean_logits))
    return max(clean_logits.kthvalue(rank).values.item() + 1e-4, 0.0)


@dataclass(kw_only=True)
class HardeningObjective(Objective):
    teacher: Teacher
    precision: str
    build_validation_loader: Callable[[], Loader]  # for this process alone

    needs_clean_view = True

    @property
    def needs_host_generators(self) -> bool:
        return False

    def prepare_step(self, batch: Batch, epoch: int) -> StepInputs:
        inputs = self.teacher.add_targets(StepInputs(batch.images, batch.targets, batch.targets, batch.clean))
        assert inputs.teacher_logits is not None
        return inputs._replace(metric_targets=inputs.teacher_logits)

    def forward(self, model: Any, inputs: StepInputs) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the expert's outputs, and its distillation loss plus the router's binary cross-entropy."""
        outputs, losses = self.teacher.compute_distillation_loss(model.run_expert, inputs)
        losses = losses + functional.softplus(-model.gate(inputs.images))
        return outputs, losses + functional.softplus(model.gate(inputs.clean_images))

    def get_test_targets(self, batch: Batch, split_name: str) -> torch.Tensor:
        return self.teacher.get_cached_logits(batch, split_name)

    @torch.no_grad()
    def select_final_weights(self, model: nn.Module, best_weights: Weights | None) -> Weights:
        """Take the best epoch, then set the router's threshold and the blend on the validation images."""
        assert isinstance(model, RoutedModel) and best_weights is not None
        last_weights = copy_state_dict_to_cpu(model)
        loader = self.build_validation_loader()
        model.eval().load_state_dict(best_weights)
        model.gate.raise_threshold(self._calibrate_router(model, loader))
        calibrated = copy_state_dict_to_cpu(model)
        candidates = [calibrated | model.blend_expert(calibrated, blend) for blend in BLENDS]
        scores = []
        with track_progress("Choosing the blend", len(BLENDS) * loader.count) as advance:
            for weights in candidates:
                model.load_state_dict(weights)
                scores.append(
                    sum(self._score_batch(model, batch, advance) for batch in loader.batches(clean=True))
                )
        model.load_state_dict(last_weights)
        best = int(np.argmax(scores))
        print(
            "Kept the best epoch on the validation images, "
            f"and {BLENDS[best]:.0%} of its change to the weights"
        )
        return candidates[best]

    def _calibrate_router(self, model: RoutedModel, loader: Loader) -> float:
        """Return the threshold from each validation image's clean view, counting a repeated image once."""
        logits: dict[int, float] = {}
        for batch in loader.batches(clean=True):
            logits |= dict(
                zip(loader.split.rows[batch.ids].tolist(), model.gate(batch.clean).tolist(), strict=True)
            )
        return compute_router_threshold(torch.tensor(list(logits.values())))

    def _score_batch(self, model: RoutedModel, batch: Batch, advance: Callable[[int], None]) -> float:
        with autocast(batch.images.device, self.precision):
            scores = self.compute_scores(model(batch.images), self.get_test_targets(batch, "val"))
        advance(len(batch.ids))
        return scores.sum().item()
