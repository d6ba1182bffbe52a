"""`SweepMetadata`: the contents of sweep.json, which say how a sweep was measured."""

from collections.abc import Mapping
from typing import Any

import msgspec

# These describe the results, and are no part of how they were measured.
_DESCRIPTIVE_FIELDS = {
    "cost",
    "data_name",
    "data_folders",
    "scales",
    "rows",
    "training",
    "training_data",
    "training_duplicates",
    "imagenet_classes",
}


class ModelIdentity(msgspec.Struct, frozen=True, omit_defaults=True):
    name: str = ""
    weights: str = ""  # a digest
    code: str | None = None  # a digest, for a model that can change under one name and set of weights
    device: str | None = None  # where it ran, if that is not the sweep's device


class ModelCost(msgspec.Struct, frozen=True, omit_defaults=True):
    parameters: int  # 0 if the weights are not torch's, as in an ONNX file
    latency_ms: float | None = None  # of one image
    hardware: str | None = None  # on which the latency was measured


class SweepMetadata(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    model: ModelIdentity
    preprocessing: dict[str, Any]
    data: dict[str, Any]  # split, images, fingerprint, and the source's notes
    data_name: str | None = None
    data_folders: list[str] = []
    # Settings
    degrade_at: str | None = None
    engine: str | None = None
    precision: str | None = None
    seed: int | None = None
    device: str | None = None
    compile: bool = False
    features: str | None = None
    class_map: dict[Any, Any] | None = None
    restrict_classes: bool = False
    metric: str | None = None  # a description of the user-defined metric
    lower_is_better: bool = False
    is_label_free: bool = False  # whether mAP or mIoU is against the model's own clean predictions
    extra: dict[str, Any] = {}  # a scorer's other metadata, which sweep.json has at its top level
    # The run
    checkpoint: str | None = None
    training: dict[str, Any] | None = None  # its config.yaml
    training_data: str | None = None
    training_duplicates: int | None = None
    # The results
    cost: ModelCost | None = None
    imagenet_classes: bool = False
    scales: dict[str, dict[str, Any]] = {}
    rows: dict[str, int] = {}  # the row count of each CSV file

    @classmethod
    def from_dict(cls, content: Mapping[str, Any]) -> "SweepMetadata":
        extra = {key: value for key, value in content.items() if key not in cls.__struct_fields__}
        return msgspec.convert({**content, "extra": extra}, cls)

    def to_dict(self) -> dict[str, Any]:
        content = msgspec.to_builtins(self, enc_hook=lambda value: value.tolist(), str_keys=True)
        extra = content.pop("extra", {})
        return content | extra

    def get_method(self) -> dict[str, Any]:
        """Return the values on which the scores depend."""
        method = {key: value for key, value in self.to_dict().items() if key not in _DESCRIPTIVE_FIELDS}
        if self.precision == "mixed":  # it reproduces the 32-bit predictions
            method["precision"] = "32"
        return method
