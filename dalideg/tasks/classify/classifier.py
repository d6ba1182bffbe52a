"""`Classifier`: a model under evaluation, with its outputs matched to the dataset's classes."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from dalideg.base.errors import InputError
from dalideg.base.precision import PRECISIONS
from dalideg.base.transfer import upload
from dalideg.data.split import Split
from dalideg.engines.pixels import Normalization
from dalideg.evaluation.acceleration import Forward
from dalideg.evaluation.inference import InferenceContext
from dalideg.evaluation.settings import ClassifierSettings
from dalideg.models.metadata import ModelMetadata, get_metadata
from dalideg.models.networks.routed import RoutedModel
from dalideg.models.output_kinds import OutputKind, check_deterministic, convert_to_logits, detect_output_kind
from dalideg.models.placement import count_outputs
from dalideg.tasks.classify import probes
from dalideg.tasks.classify.classes import (
    convert_to_synsets,
    get_imagenet_synsets,
    match_classes_to_outputs,
    read_class_map,
)


def outputs_embeddings(model: nn.Module) -> bool:
    return get_metadata(model).embedding or getattr(model, "num_classes", None) == 0


class Classifier:
    def __init__(
        self,
        model: nn.Module,
        metadata: ModelMetadata,
        split: Split,
        settings: ClassifierSettings,
        inference: InferenceContext,
    ) -> None:
        self.model = model
        self.forward: Forward = model
        self.fp16_forward: Forward | None = None  # for precision mixed
        self.metadata = metadata
        self.normalization = Normalization(
            tuple(metadata.mean or ()), tuple(metadata.std or ()), PRECISIONS[inference.precision]
        )
        self.outputs_embeddings = settings.embedding or outputs_embeddings(model)
        self.dummy_input = dummy_input = inference.set_up_model(model, (3, *metadata.crop_config.size))
        output_count = count_outputs(model, dummy_input)
        check_deterministic(model, dummy_input)
        declared_kind = OutputKind.EMBEDDING if self.outputs_embeddings else metadata.output_kind
        self.output_kind = detect_output_kind(model, dummy_input, declared_kind)
        if output_count == 1 and not self.outputs_embeddings:
            if metadata.label_names is not None and len(metadata.label_names) == 1:
                raise InputError("the model has one class, so its accuracy is always 100%")
            output_count = 2
        self.is_multi_label = self.output_kind.is_multi_label and count_outputs(model, dummy_input) > 1
        self.class_map: Any = settings.class_map
        if not isinstance(self.class_map, Mapping | None):
            self.class_map = read_class_map(Path(self.class_map).expanduser())
        self._is_pretrained = metadata.num_classes == output_count
        self.output_indices: np.ndarray | None = None  # by class; None without labels
        self.is_mapping_assumed = False
        if split.has_labels and not self.outputs_embeddings:
            self._match_classes(split, output_count, settings)
        class_count = len(np.unique(split.labels))
        self.chance_accuracy = 1 / (class_count if class_count > 1 else output_count)
        self.output_names = self._build_output_names(split, output_count)
        self.has_imagenet_classes = class_count == output_count == 1000 and self._outputs_imagenet_classes(
            split
        )
        self._restricted_outputs = None
        if settings.restrict_classes:
            restricted_outputs = (
                np.unique(self.output_indices[split.labels])
                if self.output_indices is not None
                else np.zeros(1, int)
            )
            if self.output_indices is None or len(restricted_outputs) == 1:
                raise InputError("restrict_classes leaves one output, so accuracy is always 100%")
            self.output_indices = np.searchsorted(restricted_outputs, self.output_indices)
            self.output_names = [self.output_names[output] for output in restricted_outputs]
            self._restricted_outputs = upload(restricted_outputs, inference.device)
        self.feature_layer = (
            probes.find_feature_layer(model, settings.features, lambda: model(dummy_input))
            if settings.features
            else None
        )

    def _match_classes(self, split: Split, output_count: int, settings: ClassifierSettings) -> None:
        try:
            self.output_indices, self.is_mapping_assumed = match_classes_to_outputs(
                split,
                output_count,
                self.metadata.label_names,
                self.class_map,
                self._is_pretrained,
                settings.class_order,
            )
        except InputError:
            if not split.is_flat_directory or self.class_map:
                raise
        if split.is_flat_directory and self.is_mapping_assumed:  # a directory named 3 is rarely class 3
            self.output_indices = None
            self.is_mapping_assumed = False

    def _outputs_imagenet_classes(self, split: Split) -> bool:
        names = [name[:9].lower() for name in convert_to_synsets(self.metadata.label_names or split.classes)]
        return self.output_indices is not None and (
            self._is_pretrained or names == get_imagenet_synsets(1000)
        )

    def _build_output_names(self, split: Split, output_count: int) -> list[str]:
        """Return display names: the model's class names, ImageNet's descriptions, or the dataset's."""
        names = [
            *(self.metadata.label_names or ()),
            *map(str, range(len(self.metadata.label_names or ()), output_count)),
        ]
        if not self.metadata.label_names and self._is_pretrained:
            names = get_imagenet_synsets(output_count) or names
        elif not self.metadata.label_names and self.output_indices is not None:
            for label in np.unique(split.labels):
                names[self.output_indices[label]] = split.classes[label]
        if output_count == 1000 and names == get_imagenet_synsets(output_count):
            from timm.data import ImageNetInfo

            descriptions = ImageNetInfo().label_descriptions()
            return [
                f"{synset} {description.partition(',')[0]}"
                for synset, description in zip(names, descriptions, strict=True)
            ]
        return names

    def compute_logits(self, images: torch.Tensor, uses_fp16: bool = False) -> torch.Tensor:
        forward = self.fp16_forward if uses_fp16 and self.fp16_forward else self.forward
        return self._convert_outputs(forward(images)).to(images.device)

    def compute_original_logits(self, images: torch.Tensor) -> torch.Tensor:
        """Return the logits of the model that a hardened one was made from."""
        assert isinstance(self.model, RoutedModel)
        return self._convert_outputs(self.model.model(images))

    def _convert_outputs(self, outputs: Any) -> torch.Tensor:
        compute_logits = convert_to_logits(outputs, self.output_kind)
        return (
            compute_logits
            if self._restricted_outputs is None
            else compute_logits[:, self._restricted_outputs.to(compute_logits.device)]
        )
