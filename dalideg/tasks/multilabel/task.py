"""The multi-label task."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar

import numpy as np
import torch
from torch import nn

from dalideg.base.errors import InputError
from dalideg.data.annotations.label_sets import (
    MultiLabelFiles,
    hash_label_sets,
    open_label_sets,
    read_label_matrix,
    reorder_classes,
)
from dalideg.data.dataset import Dataset
from dalideg.data.split import Split
from dalideg.evaluation.inference import InferenceContext
from dalideg.evaluation.plan import FGSM
from dalideg.evaluation.samples import select_samples
from dalideg.evaluation.scoring import Scorer
from dalideg.evaluation.settings import SweepSettings
from dalideg.loading.batches import BatchLoader
from dalideg.models.metadata import ModelMetadata
from dalideg.models.output_kinds import OutputKind
from dalideg.models.sources.user_file import is_user_file
from dalideg.runs.settings import TrainSettings
from dalideg.tasks.classify.base import ClassifierTask
from dalideg.tasks.classify.classes import get_output_class_names
from dalideg.tasks.classify.task import Classification
from dalideg.tasks.multilabel.scorer import MultiLabelScorer, compute_image_f1, compute_image_losses
from dalideg.tasks.task import HoldOutRule, Task, TaskModel, TrainingContext, TrainingData
from dalideg.training.objective import Objective


@torch.no_grad()
def _set_prior_bias(model: nn.Module, label_matrix: np.ndarray) -> None:
    """Start a new head at each class's frequency (Lin et al. 2017), so that early steps need not learn it."""
    head = [None, *(layer for layer in model.modules() if isinstance(layer, nn.Linear))][-1]
    if head is not None and head.bias is not None and head.out_features == label_matrix.shape[1]:
        head.bias.copy_(torch.from_numpy((label_matrix.sum(0) + 1) / (len(label_matrix) + 2)).logit())


class MultiLabel(Classification):
    name = "multilabel"
    metric = "f1"
    specific_settings = ClassifierTask.specific_settings
    specific_sweep_settings: ClassVar[Any] = (
        *("mean", "std", "classes", "class_map", "crop", "image_size", "batch_size", "ignore_labels"),
        *("prompt", "output_kind"),
    )

    def __init__(self, settings: TrainSettings) -> None:
        if settings.optimizer.rls != "none":
            raise InputError(f"rls does not apply to task {self.name}")
        super().__init__(settings)

    def open_dataset(self, data: Any) -> Dataset:
        return open_label_sets(data, self.settings.data.data_root)

    def build_datasets(self, select_hold_out: HoldOutRule = lambda dataset: None) -> TrainingData:
        data = Task.build_datasets(self, select_hold_out)
        if not isinstance(data.splits["train"].source, MultiLabelFiles):
            raise InputError(
                f"task {self.name} needs a table of labels, or COCO or YOLO annotations; "
                f"{data.dataset.name} is neither"
            )
        return data

    def compute_fingerprints(self, data: TrainingData) -> dict[str, str]:
        label_digests = {f"{name} labels": hash_label_sets(split) for name, split in data.splits.items()}
        return super().compute_fingerprints(data) | label_digests

    def _relabel(self, splits: dict[str, Split], metadata: ModelMetadata) -> dict[str, Split] | None:
        """Return the splits with a model's class order, or None unless it has exactly their classes."""
        classes, output_names = splits["train"].classes, get_output_class_names(metadata)
        if self.settings.model.head or sorted(classes) != sorted(output_names):
            return None
        indices = np.array([output_names.index(name) for name in classes])
        return {name: reorder_classes(split, indices, output_names) for name, split in splits.items()}

    def build_model(self, data: TrainingData, context: TrainingContext) -> TaskModel:
        model = super().build_model(data, context)
        split = model.splits["train"]
        options = self.settings.model
        has_trained_head = context.resumed or options.init or options.weights or model.metadata.frozen_norms
        if not (has_trained_head or is_user_file(options.name)):
            _set_prior_bias(model.module, np.asarray(read_label_matrix(split)))
        names = ", ".join([*map(ascii, split.classes[:4]), *["..."] * (len(split.classes) > 4)])
        return model._replace(
            metadata=replace(model.metadata, task=self.name, output_kind=OutputKind.MULTI_LABEL_LOGITS.value),
            summary=f"{model.summary}, with {len(split.classes):,} classes ({names})",
        )

    def build_objective(
        self,
        data: TrainingData,
        model: TaskModel,
        loaders: Mapping[str, BatchLoader],
        context: TrainingContext,
    ) -> Objective:
        return Task.build_objective(self, data, model, loaders, context)

    def losses(self, outputs: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        return compute_image_losses(outputs.flatten(1)[:, : targets.shape[1]], targets)

    def scores(self, outputs: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        return compute_image_f1(outputs.flatten(1)[:, : targets.shape[1]], targets)

    @classmethod
    def build_scorer(
        cls, models: Sequence[nn.Module], data: Any, settings: SweepSettings, inference: InferenceContext
    ) -> Scorer:
        plan = cls.build_sweep_plan(settings)
        if FGSM.name in plan.scales:
            raise InputError(f"fgsm is for single-label classifiers; this model's task is {cls.name}")
        samples = select_samples(
            models, data, settings.samples, partial(open_label_sets, data_root=settings.samples.data_root)
        )
        return MultiLabelScorer(models, samples, plan, settings, inference)
