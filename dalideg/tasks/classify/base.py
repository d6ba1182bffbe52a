"""What training a classifier and hardening one share: augmentation, loader options and the scorer."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from torch import nn

from dalideg.base.distributed import DistributedContext
from dalideg.base.errors import InputError
from dalideg.data.dataset import Dataset
from dalideg.data.split import Split
from dalideg.evaluation.inference import InferenceContext
from dalideg.evaluation.plan import SweepPlan, plan_sweep
from dalideg.evaluation.scoring import Scorer
from dalideg.evaluation.settings import SweepSettings
from dalideg.loading.augment import Augment
from dalideg.models.metadata import ModelMetadata
from dalideg.runs.settings import TrainSettings
from dalideg.tasks.classify.mixing import load_transform
from dalideg.tasks.classify.sweep_setup import build_classifier_scorer
from dalideg.tasks.task import Task


def resolve_digits_size(data: str, image_size: int | None, crop: str | None) -> str:
    """Return the name of the digits at `image_size`, so that they are drawn at that size and not enlarged."""
    return (
        f"digits:{image_size}"
        if data == "digits" and image_size not in (None, 32) and crop != "patch"
        else data
    )


class ClassifierTask(Task):
    defaults: ClassVar = {
        "model": "small-cnn",
        "degradation": "jpeg",
        "method": "cutblur",
        "batch_size": 128,
        "cache_gb": None,
    }
    specific_settings: ClassVar[tuple[str, ...]] = (
        "crop",
        "pad",
        "degrade_at",
        "head",
        "transform",
        "weights",
        "mean",
        "std",
    )
    specific_sweep_settings = (
        *("mean", "std", "classes", "class_order", "class_map", "restrict_classes", "features"),
        *(
            "crop",
            "image_size",
            "batch_size",
            "compile",
            "cuda_graph",
            "metric",
            "embedding",
            "ignore_labels",
        ),
        *("prompt", "output_kind", "positive_class", "false_positive_rate"),
    )

    def __init__(self, settings: TrainSettings) -> None:
        super().__init__(settings)
        if settings.model.weights and not settings.model.mean:
            raise InputError(
                "weights, mean and std must be set together, since a weights file has no normalization"
            )
        self.build_augment()  # to reject invalid settings before any data is read
        self.transform = (
            load_transform(settings.degradation.transform) if settings.degradation.transform else None
        )

    @classmethod
    def get_data_name(cls, settings: Mapping[str, Any]) -> str:
        return resolve_digits_size(settings["data"], settings.get("image_size"), settings.get("crop"))

    def build_augment(self, dataset: Dataset | None = None) -> Augment:
        degradation, data = self.settings.degradation, self.settings.data
        return Augment(
            degradation.name,
            degradation.method,
            seed=self.settings.run.seed,
            flip=bool(dataset and dataset.mirrorable) if data.flip is None else data.flip,
            pad=data.pad,
            levels=degradation.levels,
            engine=degradation.engine,
            **degradation.method_overrides,
        )

    def get_loader_options(
        self, name: str, split: Split, metadata: ModelMetadata, ranks: DistributedContext
    ) -> dict[str, Any]:
        return self.get_batching_options(name, ranks) | {
            "split": split,
            "crop": metadata.crop_config,
            "mean": metadata.mean,
            "std": metadata.std,
            "degrade_at": self.settings.degradation.degrade_at,
            "engine": self.settings.degradation.engine,
            "on_bad": self.settings.data.on_bad,
            "cache_gb": self.settings.data.cache_gb,
            "decoder": self.settings.data.decoder,
        }

    @classmethod
    def build_sweep_plan(cls, settings: SweepSettings) -> SweepPlan:
        """Allow size-changing chains, since the model's resize follows them."""
        degradation = settings.degradation
        return plan_sweep(degradation.name or (), degradation.levels, degradation.grid)

    @classmethod
    def build_scorer(
        cls, models: Sequence[nn.Module], data: Any, settings: SweepSettings, inference: InferenceContext
    ) -> Scorer:
        return build_classifier_scorer(models, data, cls.build_sweep_plan(settings), settings, inference)
