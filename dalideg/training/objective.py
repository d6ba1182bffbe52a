"""`Objective`: the targets, loss and metric that the trainer optimizes."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import torch
from torch import nn

from dalideg.loading.batches import Batch
from dalideg.models.outputs import get_main_output
from dalideg.runs.run_directory import copy_state_dict_to_cpu

PerSampleFunction = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]  # of outputs and targets
Weights = dict[str, torch.Tensor]


class StepInputs(NamedTuple):
    """The tensors of one training step, each with the batch as its first axis."""

    images: torch.Tensor
    metric_targets: torch.Tensor
    loss_targets: torch.Tensor  # after any smoothing or mixing
    clean_images: torch.Tensor | None = None
    teacher_logits: torch.Tensor | None = None
    teacher_features: torch.Tensor | None = None

    def map_tensors(self, function: Callable[[torch.Tensor], torch.Tensor]) -> "StepInputs":
        return StepInputs._make(tensor if tensor is None else function(tensor) for tensor in self)

    def split(self, count: int) -> list["StepInputs"]:
        columns = [[None] * count if tensor is None else tensor.tensor_split(count) for tensor in self]
        return list(map(StepInputs._make, zip(*columns, strict=True)))


@dataclass
class Objective:
    """Supervised training. Subclasses change the inputs, the forward pass or the final weights."""

    metric: str  # the name of what `compute_scores` returns; higher is better
    compute_losses: PerSampleFunction
    compute_scores: PerSampleFunction
    build_loss_targets: Callable[[Batch, int], torch.Tensor] = lambda batch, epoch: batch.targets

    needs_clean_view: ClassVar[bool] = False

    @property
    def needs_host_generators(self) -> bool:
        """Whether `prepare_step` may draw from the global generators of Python, NumPy or torch's CPU."""
        return True

    def prepare_step(self, batch: Batch, epoch: int) -> StepInputs:
        return StepInputs(batch.images, batch.targets, self.build_loss_targets(batch, epoch))

    def forward(self, model: Any, inputs: StepInputs) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the outputs and each sample's loss."""
        if training_loss := getattr(model, "training_loss", None):
            return training_loss(inputs.images, inputs.loss_targets)
        outputs = get_main_output(model(inputs.images))
        return outputs, self.compute_losses(outputs, inputs.loss_targets)

    def get_test_targets(self, batch: Batch, split_name: str) -> torch.Tensor:
        return batch.targets

    def select_final_weights(self, model: nn.Module, best_weights: Weights | None) -> Weights:
        """Return the weights that the run keeps. `best_weights` are from the best validation epoch."""
        return copy_state_dict_to_cpu(model)


class ModelWithLoss(nn.Module):
    """The model and its loss in one forward pass, as DDP and torch.compile require."""

    def __init__(self, model: nn.Module, objective: Objective) -> None:
        super().__init__()
        self.model = model
        self._compute_outputs_and_losses = objective.forward

    def forward(self, inputs: StepInputs) -> tuple[torch.Tensor, torch.Tensor]:
        return self._compute_outputs_and_losses(self.model, inputs)
