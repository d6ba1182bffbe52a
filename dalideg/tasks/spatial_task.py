"""What detection and segmentation share: their settings, and the comparison of a prediction to its target."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, NoReturn

import numpy as np
import torch
from PIL import Image
from torch import nn

from dalideg.base.errors import InputError
from dalideg.base.exit_status import is_out_of_memory
from dalideg.engines.pixels import Normalization
from dalideg.evaluation.inference import InferenceContext
from dalideg.evaluation.plan import FGSM, SweepPlan, plan_sweep
from dalideg.evaluation.settings import SweepSettings
from dalideg.models.metadata import get_metadata
from dalideg.models.published import get_trusted_metadata
from dalideg.runs.settings import TrainSettings
from dalideg.tasks.classify.classes import read_class_map
from dalideg.tasks.label_agreement import LabelAgreement
from dalideg.tasks.task import Task

FOUND_COLOR = (0, 200, 80)
LOST_COLOR = (255, 30, 30)


class SpatialTask(Task):
    """A task that is evaluated on images at their native size, and is not trained here."""

    defaults: ClassVar = {
        "model": "",
        "degradation": "jpeg",
        "method": "clean",
        "batch_size": 1,
        "cache_gb": 0,
    }
    specific_sweep_settings: ClassVar[tuple[str, ...]] = (
        "mean",
        "std",
        "classes",
        "class_map",
        "batch_size",
        "ignore_labels",
    )

    def __init__(self, settings: TrainSettings) -> None:
        self._reject_training()

    def _reject_training(self, *_: Any, **__: Any) -> NoReturn:
        raise InputError(
            f"task {self.name} is only for dalideg eval; to train such a model, use dalideg.Augment "
            "in your loop"
        )

    build_model = build_loaders = _reject_training

    @classmethod
    def build_sweep_plan(cls, settings: SweepSettings) -> SweepPlan:
        degradation = settings.degradation
        plan = plan_sweep(degradation.name or (), degradation.levels, degradation.grid)
        if FGSM.name in plan.scales:
            raise InputError(f"fgsm is for classifiers; this model's task is {cls.name}")
        return plan


class Comparison(NamedTuple):
    """One prediction against its target. An item is an object, or a class in a mask."""

    records: np.ndarray  # the rows that `compute_metrics` needs, whose `sample` field is left to the caller
    image_score: float
    item_labels: np.ndarray
    item_scores: np.ndarray  # how well each item was found, from 0 to 1


class Evaluator[Prediction, Target](ABC):
    """Runs one model, and compares its predictions to the annotations or to its clean predictions."""

    record_dtype: ClassVar[np.dtype]

    def __init__(self, model: nn.Module, settings: SweepSettings, inference: InferenceContext) -> None:
        overrides = settings.classifier
        metadata = get_metadata(model)
        if (overrides.mean is None) != (overrides.std is None):
            raise InputError("set both mean and std, or neither")
        if overrides.mean is not None and metadata.input == "uint8":
            raise InputError(
                "the model takes uint8 pixels and normalizes them itself; leave out mean and std"
            )
        source: Any = get_trusted_metadata(model) if overrides.mean is None else overrides
        self.normalization = Normalization(*((0, 1) if source.mean is None else (source.mean, source.std)))
        self._mean, self._std = (
            torch.tensor(values, device=inference.device)[:, None, None]
            for values in (self.normalization.mean, self.normalization.std)
        )
        self.model = model
        self.metadata = metadata
        names = metadata.label_names if overrides.classes is None else overrides.classes
        self.output_names = None if names is None else list(map(str, names))
        self._has_named_outputs = overrides.classes is not None
        self.class_map: Any = overrides.class_map
        if not isinstance(self.class_map, Mapping | None):
            self.class_map = read_class_map(Path(self.class_map).expanduser())
        if self.class_map:
            self.class_map = {str(key): output for key, output in self.class_map.items()}
        self.label_agreement = LabelAgreement()

    def normalize(self, images: torch.Tensor) -> torch.Tensor:
        return (images / 255 - self._mean) / self._std

    def run_model(self, inputs: Any, input_description: str) -> Any:
        try:
            return self.model(inputs)
        except (RuntimeError, AttributeError, TypeError, AssertionError) as error:
            if is_out_of_memory(error):
                raise
            raise InputError(f"the model fails on {input_description}: {error}") from error

    def get_class_name(self, label: int) -> str:
        return (
            self.output_names[label]
            if 0 <= label < len(self.output_names or ()) and self.output_names
            else str(label)
        )

    def get_sweep_metadata(self) -> dict[str, Any]:
        """Return the settings that the scores depend on, as keys of sweep.json."""
        normalization = {"mean": list(self.normalization.mean), "std": list(self.normalization.std)}
        entries = {
            "class_map": self.class_map and dict(self.class_map),
            "classes": self._has_named_outputs and self.output_names,
        }
        preprocessing = {"crop": "own"} | ({} if self.metadata.input == "uint8" else normalization)
        return {"preprocessing": preprocessing} | {key: value for key, value in entries.items() if value}

    def summarize_preprocessing(self) -> str:
        if self.metadata.processor:
            return "whole images, through the model's processor"
        mean, std = (
            ",".join(f"{value:.3g}" for value in values)
            for values in (self.normalization.mean, self.normalization.std)
        )
        return "whole images" + ("" if self.metadata.input == "uint8" else f", mean {mean}, std {std}")

    @abstractmethod
    def predict(self, images: torch.Tensor, size: tuple[int, ...]) -> Sequence[Prediction]:
        """Return the predictions on uint8 (N, 3, H, W) `images`, scaled to the clean image's `size`."""

    @abstractmethod
    def get_target(self, sample: int, size: tuple[int, ...], clean_prediction: Prediction) -> Target: ...

    @abstractmethod
    def compare(self, prediction: Prediction, target: Target) -> Comparison: ...

    @abstractmethod
    def find_lost(self, clean_scores: np.ndarray, scores: np.ndarray) -> np.ndarray:
        """Return a mask of the items that are lost, from their `item_scores`."""

    def summarize_target(self, target: Target) -> np.ndarray:
        """Return the rows that `compute_metrics` needs once for each image, and not at each step."""
        return np.empty(0, self.record_dtype)

    @abstractmethod
    def compute_metrics(
        self, records: np.ndarray, target_records: np.ndarray, weights: np.ndarray
    ) -> dict[str, np.ndarray]:
        """Return `BootstrapScorer.compute_step_metrics`. A record's `sample` is its row in `weights`."""

    @abstractmethod
    def get_item_box(self, target: Target, item: int) -> np.ndarray:
        """Return the (left, top, right, bottom) of an item."""

    @abstractmethod
    def draw_items(
        self,
        image: Image.Image,
        prediction: Prediction,
        target: Target,
        is_selected: np.ndarray,
        line_width: int,
    ) -> None:
        """Mark the selected items on `image`, as found or lost in `prediction`."""
