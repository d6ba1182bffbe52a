"""`ModelMetadata`: a model's preprocessing, outputs and identity. Modules carry it as `pretrained_cfg`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Any

import msgspec
import numpy as np
import torch
from torch import nn

from dalideg.base.errors import InputError
from dalideg.loading.crop_config import ResizeCropConfig
from dalideg.models.processors import ProcessorTransform

_ANY_SIZE_TASKS = ("detect", "segment", "restore")


@dataclass(frozen=True, kw_only=True)
class ModelMetadata:
    """Field names are the keys of timm's `pretrained_cfg`, and of a run's weights file. None is unknown."""

    # Preprocessing
    mean: list[float] | None = None  # for pixels scaled to 0..1
    std: list[float] | None = None
    input_size: list[int] | None = None  # (C, H, W)
    fixed_size: bool = False  # the model takes no other size
    input: str | None = None  # "uint8" for an ONNX model that normalizes its input
    crop: str | None = None
    crop_pct: float | None = None
    crop_mode: str | None = None
    interpolation: str | None = None
    processor: str | None = None  # the JSON settings of a Hugging Face image processor
    resize_side: int | None = None  # a segmenter's shorter side, if it takes any aspect ratio
    # Outputs
    task: str | None = None
    label_names: list[str] | None = None
    num_classes: int | None = None  # of a published head
    num_outputs: int | None = None
    embedding: bool = False
    output_kind: str | None = None  # an OutputKind that probing cannot find
    reduces_labels: bool = False  # a segmenter's output 0 is the mask value 1, and 0 is ignored
    scale: int | None = None  # a restorer's
    raw_white: int | None = None
    real_esrgan: dict[str, Any] | None = None
    # Construction and training
    model: str | None = None  # the name that `create_model` takes
    model_options: dict[str, Any] = field(default_factory=dict)
    hub_config: dict[str, Any] | None = None
    frozen_norms: bool = False
    # Identity
    architecture: str | None = None  # timm's name
    published_weights: str | None = None  # the digest of the weights as downloaded
    teacher: str | None = None  # the digest of its weights
    training_data: str | None = None  # the fingerprint of the training split
    run_directory: str | None = None  # set by `load_model`
    checkpoint: str | None = None

    @classmethod
    def from_dict(cls, config: Mapping[str, Any]) -> "ModelMetadata":
        """Validate the keys of `config` that are fields."""
        values = {
            entry.name: config[entry.name] for entry in fields(cls) if config.get(entry.name) is not None
        }
        for name in values.keys() & {"mean", "std", "input_size"}:
            values[name] = np.ravel(values[name]).tolist()
        if "label_names" in values:
            values["label_names"] = list(map(str, values["label_names"]))
        try:
            return msgspec.convert(values, cls)
        except msgspec.ValidationError as error:
            raise InputError(f"the model's pretrained_cfg is invalid: {error}") from error

    def to_dict(self) -> dict[str, Any]:
        """Return the fields that differ from their defaults, and always `label_names`."""
        values = {entry.name: getattr(self, entry.name) for entry in fields(self)}
        defaults = vars(ModelMetadata())
        return {
            name: value for name, value in values.items() if value != defaults[name] or name == "label_names"
        }

    @cached_property
    def crop_config(self) -> ResizeCropConfig:
        """The resize and crop. Like timm's transform, it uses `input_size` and not `test_input_size`."""
        assert self.input_size is not None
        crop_mode = self.crop_mode or (None if self.crop else "center")
        return ResizeCropConfig(
            self.crop or "resized",
            (self.input_size[1], self.input_size[2]),
            self.crop_pct or 0.875,
            self.interpolation or "bilinear",
            crop_mode,
            tuple(self.mean or ()) if crop_mode == "border" else (),
            ProcessorTransform(self.processor) if self.processor else None,
        )

    def with_crop_config(self, crop_config: ResizeCropConfig) -> "ModelMetadata":
        return replace(
            self,
            input_size=[3, *crop_config.size],
            crop=crop_config.crop,
            crop_pct=crop_config.crop_pct,
            crop_mode=crop_config.crop_mode,
            interpolation=crop_config.interpolation,
            processor=getattr(crop_config.processor, "settings_json", None),
        )

    def with_normalization(self, mean: Any, std: Any) -> "ModelMetadata":
        return replace(self, mean=np.ravel(mean).tolist(), std=np.ravel(std).tolist())

    def describe_preprocessing(self) -> dict[str, Any]:
        """Return sweep.json's `preprocessing`."""
        names = ["mean", "std", "input_size", "crop", "crop_pct", "interpolation"]
        return {
            name: getattr(self, name)
            for name in names + ["crop_mode"] * (self.crop_mode not in (None, "center"))
        }


def get_pretrained_cfg(model: nn.Module) -> dict[str, Any]:
    """Return the model's `pretrained_cfg`, also from inside a wrapper such as DistributedDataParallel."""
    inner = getattr(model, "module", None)
    return getattr(model, "pretrained_cfg", None) or getattr(inner, "pretrained_cfg", None) or {}


def get_metadata(model: nn.Module) -> ModelMetadata:
    return ModelMetadata.from_dict(get_pretrained_cfg(model))


def parse_factory_metadata(value: Any) -> ModelMetadata:
    """Convert a factory's second result: a dict of timm's keys, or one of torchvision's sets of weights."""
    if isinstance(value, Mapping):
        size: Any = value.get("input_size")
        required = set() if value.get("task") in _ANY_SIZE_TASKS else {"mean", "std", "input_size"}
        if not required <= value.keys() or np.shape(size) not in ((), (3,)):
            raise InputError("a factory's metadata needs mean, std and input_size, as 224 or (3, 224, 224)")
        return ModelMetadata.from_dict(
            {**value, "input_size": size if np.ndim(size) or not size else [3, size, size]}
        )
    transforms = value.transforms() if hasattr(value, "transforms") else None
    if type(transforms).__name__ == "ObjectDetection":  # the detector normalizes its inputs
        return ModelMetadata(task="detect", label_names=list(value.meta["categories"]))
    if transforms is None or not hasattr(transforms, "mean"):
        raise InputError(
            f"a factory's metadata is a dict or torchvision's weights, not {type(value).__name__}"
        )
    if not hasattr(transforms, "crop_size"):
        return ModelMetadata(
            task="segment",
            mean=list(transforms.mean),
            std=list(transforms.std),
            resize_side=transforms.resize_size and transforms.resize_size[0],
            label_names=list(value.meta["categories"]),
        )
    return ModelMetadata(
        mean=list(transforms.mean),
        std=list(transforms.std),
        input_size=[3, transforms.crop_size[0], transforms.crop_size[-1]],
        crop_pct=transforms.crop_size[0]
        / transforms.resize_size[0]
        * (1 - 1e-12),  # the side is rounded down
        interpolation=transforms.interpolation.value,
        label_names=list(value.meta["categories"]),
    )


@dataclass(frozen=True, eq=False)
class NormalizeUint8:
    """A forward pre-hook that normalizes uint8 images, and passes any others."""

    mean: Sequence[float]
    std: Sequence[float]

    def __call__(self, _model: nn.Module, inputs: tuple[Any, ...]) -> torch.Tensor | None:
        if len(inputs) != 1 or inputs[0].dtype != torch.uint8:
            return None
        mean = torch.tensor(self.mean, device=inputs[0].device)[:, None, None]
        std = torch.tensor(self.std, device=inputs[0].device)[:, None, None]
        return (inputs[0].float() / 255 - mean) / std
