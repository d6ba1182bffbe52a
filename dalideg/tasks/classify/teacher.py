"""Distillation (Hinton, Vinyals and Dean 2015): a student learns a teacher's outputs on clean views."""

from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from dalideg.base.errors import InputError
from dalideg.base.precision import autocast
from dalideg.loading.batches import Batch
from dalideg.models.create import create_model
from dalideg.models.metadata import ModelMetadata
from dalideg.models.output_kinds import OutputKind, convert_to_logits, detect_output_kind
from dalideg.models.outputs import get_main_output
from dalideg.models.published import get_trusted_metadata
from dalideg.runs import run_directory as runs
from dalideg.training.objective import StepInputs

TEMPERATURE = 2
FEATURE_WEIGHT = 5


def load_teacher(name: str, trust_code: bool) -> nn.Module:
    with torch.random.fork_rng(devices=[]):
        if (Path(name).expanduser() / runs.CONFIG_FILE).is_file():
            return runs.load_model(name, trust_code=trust_code)
        model = create_model(name, pretrained=True, trust_code=trust_code)
    if not get_trusted_metadata(model).mean:
        raise InputError(
            f"the teacher {name} does not declare its mean and std; return them from its factory"
        )
    return model


def _find_last_feature_layer(
    model: nn.Module, dummy_input: torch.Tensor
) -> tuple[nn.Module | None, tuple[int, ...]]:
    """Return the last layer that outputs feature maps or tokens, and their shape."""
    layers: list[tuple[nn.Module | None, tuple[int, ...]]] = [(None, ())]

    def record_layer(layer: nn.Module, _inputs: object, output: object) -> None:
        if isinstance(output, torch.Tensor) and output.ndim > 2 and output[0, 0].numel() > 1:
            layers.append((layer, tuple(output.shape[1:])))

    with ExitStack() as hooks, torch.no_grad():
        for layer in model.modules():
            hooks.enter_context(layer.register_forward_hook(record_layer))
        model(dummy_input)
    return layers[-1]


def _forward_with_features(
    forward: Any, layer: nn.Module | None, images: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor | None]:
    features = []
    with ExitStack() as hooks:
        if layer is not None:
            hooks.enter_context(layer.register_forward_hook(lambda _, __, output: features.append(output)))
        outputs = get_main_output(forward(images))
    return outputs, features[-1].flatten(1).float() if features else None


class Teacher:
    def __init__(
        self,
        model: nn.Module,
        student: nn.Module,
        student_metadata: ModelMetadata,
        dummy_input: torch.Tensor,
        precision: str,
    ) -> None:
        """Both models are on the device and in eval mode. `dummy_input` has the student's input size."""
        metadata = student_metadata if model is student else get_trusted_metadata(model)
        student_mean, student_std, mean, std = (
            torch.tensor(values, device=dummy_input.device).reshape(-1, 1, 1)
            for values in (student_metadata.mean, student_metadata.std, metadata.mean, metadata.std)
        )
        self._model = model
        self._precision = precision
        self._gain = student_std / std
        self._offset = (student_mean - mean) / std
        self._input_size = (
            None if model is student else tuple((metadata.input_size or dummy_input.shape)[-2:])
        )
        self._cached_logits: dict[tuple[str, bytes], torch.Tensor] = {}
        teacher_input = self._convert_input(dummy_input)
        self._output_kind = detect_output_kind(
            model, teacher_input, OutputKind.EMBEDDING if metadata.embedding else metadata.output_kind
        )
        self._student_output_kind = self._output_kind if model is student else OutputKind.LOGITS
        self._feature_layer, teacher_shape = _find_last_feature_layer(model, teacher_input)
        self._student_feature_layer, student_shape = _find_last_feature_layer(student, dummy_input)
        if student_shape != teacher_shape:  # then only the outputs can be compared
            self._feature_layer = self._student_feature_layer = None

    @property
    def teaches_features(self) -> bool:
        return self._feature_layer is not None

    def _convert_input(self, student_images: torch.Tensor) -> torch.Tensor:
        images = (student_images * self._gain + self._offset).float()
        if self._input_size in (None, tuple(images.shape[2:])):
            return images
        return functional.interpolate(images, self._input_size, mode="bilinear", antialias=True)

    @torch.no_grad()
    def add_targets(self, inputs: StepInputs) -> StepInputs:
        """Return `inputs` with the teacher's logits and features on the clean views."""
        assert inputs.clean_images is not None
        with autocast(inputs.images.device, self._precision):
            outputs, features = _forward_with_features(
                self._model, self._feature_layer, self._convert_input(inputs.clean_images)
            )
        return inputs._replace(
            teacher_logits=convert_to_logits(outputs, self._output_kind), teacher_features=features
        )

    @torch.no_grad()
    def get_cached_logits(self, batch: Batch, split_name: str) -> torch.Tensor:
        """Return the logits on a test batch's clean views, which are the same in every epoch."""
        key = split_name, batch.ids.tobytes()
        if key not in self._cached_logits:
            assert batch.clean is not None
            self._cached_logits[key] = convert_to_logits(
                self._model(self._convert_input(batch.clean)), self._output_kind
            )
        return self._cached_logits[key]

    def _to_distributions(self, logits: torch.Tensor) -> torch.Tensor:
        """Return logits of shape (N, distributions, classes). Each multi-label output is a distribution."""
        if self._output_kind.is_multi_label:
            return torch.stack([torch.zeros_like(logits), logits], 2)
        return logits[:, None]

    def compute_output_losses(self, outputs: torch.Tensor, teacher_logits: torch.Tensor) -> torch.Tensor:
        logits = convert_to_logits(outputs, self._student_output_kind)
        if self._output_kind == OutputKind.EMBEDDING:
            return 1 - functional.cosine_similarity(logits, teacher_logits)
        student, teacher = (
            (self._to_distributions(values) / TEMPERATURE).log_softmax(2)
            for values in (logits, teacher_logits)
        )
        return TEMPERATURE**2 * (teacher.exp() * (teacher - student)).sum((1, 2))

    def compute_overlap(self, outputs: torch.Tensor, teacher_logits: torch.Tensor) -> torch.Tensor:
        """Return sum(min(p_student, p_teacher)) for each sample, or the cosine of two embeddings."""
        logits = convert_to_logits(outputs, self._student_output_kind)
        if self._output_kind == OutputKind.EMBEDDING:
            return functional.cosine_similarity(logits, teacher_logits)
        student, teacher = (self._to_distributions(values).softmax(2) for values in (logits, teacher_logits))
        return torch.minimum(student, teacher).sum(2).mean(1)

    def compute_distillation_loss(
        self, student: Any, inputs: StepInputs
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the student's outputs on `inputs.images`, and each sample's loss."""
        assert inputs.teacher_logits is not None
        outputs, features = _forward_with_features(student, self._student_feature_layer, inputs.images)
        losses = self.compute_output_losses(outputs, inputs.teacher_logits)
        if features is not None and inputs.teacher_features is not None:
            scale = inputs.teacher_features.square().mean(1).clamp(min=1e-6)
            losses = losses + FEATURE_WEIGHT * (features - inputs.teacher_features).square().mean(1) / scale
        return outputs, losses
