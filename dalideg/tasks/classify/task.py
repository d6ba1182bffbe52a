"""Training a classifier."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn

from dalideg.base.errors import InputError, check_name
from dalideg.base.precision import PRECISIONS
from dalideg.base.transfer import upload
from dalideg.data.split import Split
from dalideg.loading.batches import Batch, BatchLoader
from dalideg.loading.crop_config import ResizeCropConfig, resolve_crop_config
from dalideg.loading.loader import Loader
from dalideg.loading.smoothing import sample_smoothed_labels
from dalideg.models.metadata import ModelMetadata, get_metadata
from dalideg.models.placement import count_outputs, create_dummy_input, move_to_device
from dalideg.models.published import compute_weights_digest
from dalideg.runs.settings import TrainSettings
from dalideg.tasks.classify.base import ClassifierTask
from dalideg.tasks.classify.classes import convert_to_synsets, find_class_indices, get_output_class_names
from dalideg.tasks.classify.objective import ClassificationObjective, DistillationObjective
from dalideg.tasks.classify.teacher import Teacher, load_teacher
from dalideg.tasks.task import HoldOutRule, TaskModel, TrainingContext, TrainingData
from dalideg.training.initial_model import build_initial_model, prepare_model, read_initial_metadata
from dalideg.training.objective import Objective

Splits = dict[str, Split]


def _has_labels(data: TrainingData) -> bool:
    return len(np.unique((data.dataset.undivided or data.splits["train"]).labels)) > 1


class Classification(ClassifierTask):
    name = "classify"
    metric = "top1"
    specific_settings = (*ClassifierTask.specific_settings, "label_smoothing", "teacher", "mixup", "cutmix")

    def __init__(self, settings: TrainSettings) -> None:
        check_name("rls", settings.optimizer.rls, ("none", "on", "even"))
        super().__init__(settings)

    def build_datasets(self, select_hold_out: HoldOutRule = lambda dataset: None) -> TrainingData:
        data = super().build_datasets(select_hold_out)
        if not _has_labels(data) and not self.settings.model.teacher:
            split = data.splits["train"]
            raise InputError(
                f"{data.dataset.name} has one class to train on, {split.classes[split.labels[0]]!r}. "
                "Put each class in a separate directory, or to train a restorer add --task restore"
            )
        return data

    def build_model(self, data: TrainingData, context: TrainingContext) -> TaskModel:
        settings = self.settings
        ranks, precision, resumed = context
        initial = resumed or ranks.run_on_main(
            partial(read_initial_metadata, settings.model, settings.run.trust_code)
        )
        crop_config = (
            resumed.crop_config if resumed else self._select_crop_config(initial, data.splits["train"])
        )
        relabeled = self._relabel(data.splits, initial)
        splits, keeps_head = relabeled or data.splits, relabeled is not None
        teacher = None
        if settings.model.teacher:
            teacher = ranks.run_main_first(
                partial(load_teacher, settings.model.teacher, settings.run.trust_code)
            )
            splits = self._relabel_for_teacher(splits, get_metadata(teacher), _has_labels(data))
            keeps_head = convert_to_synsets(splits["train"].classes) == convert_to_synsets(
                get_output_class_names(initial)
            )
            if resumed and resumed.teacher != compute_weights_digest(teacher):
                raise InputError(f"cannot resume: the teacher {settings.model.teacher} has changed")
        classes = splits["train"].classes
        module, metadata = build_initial_model(
            settings.model,
            ranks,
            resumed,
            classes,
            image_size=crop_config.size,
            trust_code=settings.run.trust_code,
        )
        dummy_input = create_dummy_input((3, *crop_config.size), ranks.device)
        prepare_model(module, dummy_input, precision)
        output_count = count_outputs(module, dummy_input)
        if output_count < len(classes):
            raise InputError(
                f"the data has labels beyond the model's {output_count} outputs: it has "
                f"{len(classes)} classes"
            )
        metadata = replace(
            metadata.with_crop_config(crop_config),
            label_names=list(classes),
            # A pretrained head was fitted to the norms' statistics, which would drift.
            frozen_norms=resumed.frozen_norms if resumed else keeps_head and settings.model.pretrained,
            teacher=None if teacher is None else compute_weights_digest(teacher),
        )
        summary = f"{len(splits['train']):,} images at {crop_config.summary()}"
        return TaskModel(module, metadata, splits, summary, teacher)

    def _select_crop_config(self, initial: ModelMetadata, training_split: Split) -> ResizeCropConfig:
        data = self.settings.data
        if initial.input_size and data.crop is None:
            return initial.crop_config.with_image_size(data.image_size)
        return resolve_crop_config(training_split, data.crop, data.image_size)

    def _relabel(self, splits: Splits, metadata: ModelMetadata) -> Splits | None:
        """Return the splits with a model's class indices, or None unless it knows all of their classes."""
        for classes in (
            ()
            if self.settings.model.head
            else (get_output_class_names(metadata), convert_to_synsets(get_output_class_names(metadata)))
        ):
            if (indices := find_class_indices(list(splits.values()), classes)) is not None:
                return {
                    name: replace(split, labels=indices[split.labels], classes=classes)
                    for name, split in splits.items()
                }
        return None

    def _relabel_for_teacher(self, splits: Splits, metadata: ModelMetadata, has_labels: bool) -> Splits:
        """Give the student the teacher's outputs, in their order."""
        if not has_labels and (classes := get_output_class_names(metadata)):
            return {
                name: replace(split, labels=0 * split.labels, classes=classes)
                for name, split in splits.items()
            }
        relabeled = self._relabel(splits, metadata)
        if relabeled is None:
            raise InputError(
                f"the teacher {self.settings.model.teacher} must name its classes, and have all of the data's"
            )
        return relabeled

    def build_loaders(
        self, data: TrainingData, model: TaskModel, context: TrainingContext
    ) -> dict[str, BatchLoader]:
        metadata = model.metadata
        loaders: dict[str, BatchLoader] = {}
        for name, split in model.splits.items():  # the first is train, whose statistics the others take
            options = self.get_loader_options(name, split, metadata, context.ranks)
            if name == "train":
                options |= {"augment": self.build_augment(data.dataset), "transform": self.transform}
            loaders[name] = loader = Loader(None, dtype=PRECISIONS[context.precision], **options)
            metadata = metadata.with_normalization(loader.mean, loader.std)
        return loaders

    def build_objective(
        self,
        data: TrainingData,
        model: TaskModel,
        loaders: Mapping[str, BatchLoader],
        context: TrainingContext,
    ) -> Objective:
        dummy_input = create_dummy_input((3, *model.metadata.crop_config.size), context.ranks.device)
        output_count = count_outputs(model.module, dummy_input)
        arguments: Any = (
            self.metric,
            self.losses,
            self.scores,
            partial(self._smooth_labels, model.splits["train"], output_count),
        )
        options: dict[str, Any] = {"settings": self.settings.optimizer, "output_count": output_count}
        if model.teacher is None:
            return ClassificationObjective(*arguments, **options)
        teacher_size = get_metadata(model.teacher).input_size or dummy_input.shape[1:]
        move_to_device(model.teacher.eval(), create_dummy_input(tuple(teacher_size), dummy_input.device))
        teacher = Teacher(model.teacher, model.module, model.metadata, dummy_input, context.precision)
        context.ranks.log(
            f"Distilling the teacher's {'outputs and features' if teacher.teaches_features else 'outputs'}"
            + ("" if _has_labels(data) else ", with its predictions for labels")
        )
        return DistillationObjective(*arguments, **options, teacher=teacher, has_labels=_has_labels(data))

    def _smooth_labels(self, split: Split, output_count: int, batch: Batch, epoch: int) -> torch.Tensor:
        optimizer = self.settings.optimizer
        labels = batch.targets
        if smoothing := optimizer.label_smoothing:
            soft_targets = torch.full(
                (len(labels), output_count), smoothing / output_count, device=labels.device
            )
            return soft_targets.scatter_(1, labels[:, None], 1 - smoothing * (1 - 1 / output_count))
        if optimizer.rls == "none":
            return labels
        host_labels = split.labels[batch.ids]  # read on the host, to avoid a GPU synchronization
        is_even = optimizer.rls == "even"
        return upload(
            sample_smoothed_labels(
                host_labels, output_count, is_even, batch.ids, self.settings.run.seed, epoch
            ),
            labels.device,
        )

    def losses(self, outputs: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        return nn.functional.cross_entropy(outputs.flatten(1).float(), targets, reduction="none")

    def scores(self, outputs: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        return outputs.flatten(1).argmax(1) == targets
