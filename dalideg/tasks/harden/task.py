"""The task of hardening: train an expert on degraded images to match the model's outputs on clean ones."""

from collections.abc import Generator, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar, override

import numpy as np

from dalideg.base.distributed import DistributedContext
from dalideg.base.errors import InputError
from dalideg.data.dataset import Dataset, make_numbered_classes
from dalideg.data.readers import open_data
from dalideg.data.split import Split
from dalideg.loading.batches import Batch, BatchLoader
from dalideg.loading.crop_config import ResizeCropConfig, resolve_crop_config
from dalideg.loading.loader import Loader
from dalideg.models.networks.routed import RoutedModel
from dalideg.models.placement import count_outputs, create_dummy_input
from dalideg.runs.run_directory import read_settings
from dalideg.runs.settings import TrainSettings
from dalideg.tasks.classify.base import ClassifierTask
from dalideg.tasks.classify.classes import get_output_class_names
from dalideg.tasks.classify.teacher import Teacher
from dalideg.tasks.harden.input_quality import check_images_are_clean
from dalideg.tasks.harden.objective import HardeningObjective
from dalideg.tasks.task import TaskModel, TrainingContext, TrainingData
from dalideg.training.initial_model import build_initial_model, prepare_model, read_initial_metadata
from dalideg.training.objective import Objective

VAL_FRACTION = 0.1
MIN_VAL_SAMPLES = 256  # fewer images are each repeated at several levels
MAX_VAL_SAMPLES = 2000
MAX_VAL_REPEATS = 8


class _ValidationLoader(Loader):
    """Center crops, with the same degradations in every epoch."""

    @override
    def _get_window_sampler(self, epoch: int) -> None:
        return None

    @override
    def _render(self, groups: list[np.ndarray], epoch: int, clean: bool) -> Generator[Batch, None, None]:
        return super()._render(groups, 0, clean)


class Hardening(ClassifierTask):
    name = "harden"
    metric = "likeness"
    defaults: ClassVar = ClassifierTask.defaults | {
        "degradation": "jpeg=1..50:2,blur=0.5..4,noise=5..50",
        "method": "degraded",
        "batch_size": 32,
        "epochs": 10,
        "pad": 0,
    }
    specific_settings = (*ClassifierTask.specific_settings, "allow_degraded", "pictures")
    validation_selects_weights = True

    @classmethod
    def get_optimizer_defaults(cls, lr: float, weight_decay: float) -> tuple[float, float]:
        return lr, 0.0  # decay would pull the expert toward zero, and not toward its model

    def __init__(self, settings: TrainSettings) -> None:
        super().__init__(settings)
        model = settings.model
        if not (model.init or model.pretrained or model.weights):
            raise InputError("hardening needs trained weights: set --model to a run or a pretrained model")
        if (
            model.freeze
            or settings.optimizer.rls != "none"
            or settings.degradation.resolve_method().share_degraded != 1
        ):
            raise InputError("hardening does not support freeze, rls, or a share_degraded other than 1")

    def open_dataset(self, data: Any) -> Dataset:
        """Zero the labels, so that nothing in training depends on them."""
        dataset = super().open_dataset(data)
        splits = {
            name: replace(split, labels=np.zeros_like(split.labels)) for name, split in dataset.splits.items()
        }
        return replace(dataset, splits=splits)

    def get_val_fraction(self, dataset: Dataset) -> float:
        return self.settings.data.val_share or (
            0 if {"val", "test"} <= dataset.splits.keys() else VAL_FRACTION
        )

    def build_model(self, data: TrainingData, context: TrainingContext) -> TaskModel:
        settings = self.settings
        ranks, precision, resumed = context
        initial = resumed or ranks.run_on_main(
            lambda: read_initial_metadata(settings.model, settings.run.trust_code)
        )
        if not initial.mean or initial.task == "restore":
            raise InputError(
                f"{settings.model.name} must be a classifier that declares its mean and std; "
                "otherwise set --weights, --mean and --std"
            )
        if not resumed and initial.model_options.get("gated"):
            raise InputError(f"{settings.model.init} is already hardened; harden its original model")
        training_split = data.splits["train"]
        crop_config = (
            initial.crop_config
            if initial.input_size
            else resolve_crop_config(training_split, settings.data.crop, settings.data.image_size)
        )
        if not resumed and not settings.data.allow_degraded:
            ranks.run_on_main(
                lambda: check_images_are_clean(training_split, crop_config, self._open_original_data())
            )

        classes = get_output_class_names(initial) or (data.dataset.classes if settings.model.weights else ())
        head = classes[: initial.num_outputs] if resumed or not settings.model.pretrained else None
        original, metadata = build_initial_model(
            settings.model,
            ranks,
            resumed,
            head,
            image_size=crop_config.size,
            trust_code=settings.run.trust_code,
        )
        module = original if isinstance(original, RoutedModel) else RoutedModel(original)
        dummy_input = create_dummy_input((3, *crop_config.size), ranks.device)
        prepare_model(module.model, dummy_input, precision)
        module.to(ranks.device)

        output_count = count_outputs(module.model, dummy_input)
        if not classes and not initial.embedding:
            class_count = max(output_count, 2)
            classes = (
                data.dataset.classes
                if len(data.dataset.classes) == class_count
                else make_numbered_classes(class_count)
            )
        metadata = replace(
            metadata.with_normalization(initial.mean, initial.std).with_crop_config(crop_config),
            label_names=list(classes) or None,
            embedding=initial.embedding,
            output_kind=initial.output_kind,
            num_outputs=None if initial.embedding else output_count,
            model_options=metadata.model_options | {"gated": True},
        )
        training_crop_config = self._get_training_crop_config(crop_config)
        summary = f"{len(training_split):,} unlabeled images at {training_crop_config.summary()}"
        return TaskModel(module, metadata, data.splits, summary)

    def _open_original_data(self) -> Split | None:
        """Return the images that the model was trained on, if it is a run and they are still there."""
        with suppress(InputError, OSError):
            if self.settings.model.init:
                data = read_settings(Path(self.settings.model.init)).data
                splits = open_data(data.name, data.data_root).splits
                return splits.get("train") or next(iter(splits.values()))
        return None

    def _get_training_crop_config(self, crop_config: ResizeCropConfig) -> ResizeCropConfig:
        data = self.settings.data
        return replace(crop_config, crop=data.crop or crop_config.crop).with_image_size(data.image_size)

    def build_loaders(
        self, data: TrainingData, model: TaskModel, context: TrainingContext
    ) -> dict[str, BatchLoader]:
        """Return float32 loaders, since the router would learn the rounding of 16 bits."""
        metadata = model.metadata.with_crop_config(self._get_training_crop_config(model.metadata.crop_config))
        options = self.get_loader_options("train", model.splits["train"], metadata, context.ranks)
        return {
            "train": Loader(None, self.build_augment(data.dataset), transform=self.transform, **options),
            "val": self._build_validation_loader(data, model, context.ranks),
        }

    def _build_validation_loader(
        self, data: TrainingData, model: TaskModel, ranks: DistributedContext
    ) -> Loader:
        split = model.splits["val"]
        count = min(max(len(split), MIN_VAL_SAMPLES), MAX_VAL_SAMPLES, MAX_VAL_REPEATS * len(split))
        samples = split.take("val", np.arange(count) * len(split) // count)
        options = self.get_loader_options("val", samples, model.metadata, ranks)
        return _ValidationLoader(None, self.build_augment(data.dataset), shuffle=False, **options)

    def build_objective(
        self,
        data: TrainingData,
        model: TaskModel,
        loaders: Mapping[str, BatchLoader],
        context: TrainingContext,
    ) -> Objective:
        assert isinstance(model.module, RoutedModel)
        original, device = model.module.model, context.ranks.device
        dummy_input = create_dummy_input(
            (3, *self._get_training_crop_config(model.metadata.crop_config).size), device
        )
        teacher = Teacher(original, original, model.metadata, dummy_input, context.precision)
        return HardeningObjective(
            self.metric,
            teacher.compute_output_losses,
            teacher.compute_overlap,
            teacher=teacher,
            precision=context.precision,
            build_validation_loader=lambda: self._build_validation_loader(
                data, model, DistributedContext(device)
            ),
        )
