"""`Task`: the builders of datasets, model, loaders, objective and scorer for one kind of training."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from torch import nn

from dalideg.base.distributed import DistributedContext
from dalideg.data.dataset import Dataset
from dalideg.data.readers import open_data
from dalideg.data.split import Split
from dalideg.evaluation.inference import InferenceContext
from dalideg.evaluation.plan import SweepPlan, plan_sweep
from dalideg.evaluation.scoring import Scorer
from dalideg.evaluation.settings import SweepSettings
from dalideg.loading.batches import Batch, BatchLoader
from dalideg.models.metadata import ModelMetadata
from dalideg.runs.settings import TrainSettings
from dalideg.training.objective import Objective

HoldOutRule = Callable[[Dataset], np.ndarray | None]  # for undivided data; None keeps the usual hold-out


class TrainingData(NamedTuple):
    dataset: Dataset
    splits: dict[str, Split]  # train, test and perhaps val


class TrainingContext(NamedTuple):
    ranks: DistributedContext
    precision: str = "32"
    resumed: ModelMetadata | None = None  # the run's metadata, if it is being resumed


class TaskModel(NamedTuple):
    module: nn.Module  # on its device
    metadata: ModelMetadata  # enough to build it again; mean and std are None if the loaders compute them
    splits: dict[str, Split]  # with labels that index the module's outputs
    summary: str
    teacher: nn.Module | None = None


class Task(ABC):
    """Each builder takes the results of those before it, and keeps no state."""

    name: ClassVar[str]
    metric: str  # higher is better
    defaults: ClassVar[dict[str, Any]]  # of model, degradation, method, batch_size and cache_gb
    # The training and sweep settings that not every task accepts
    specific_settings: ClassVar[tuple[str, ...]] = ()
    specific_sweep_settings: ClassVar[tuple[str, ...]] = ()
    validation_selects_weights: ClassVar[bool] = False  # whether the final weights depend on the val split

    def __init__(self, settings: TrainSettings) -> None:
        self.settings = settings

    @classmethod
    def get_optimizer_defaults(cls, lr: float, weight_decay: float) -> tuple[float, float]:
        """Return the task's default (lr, weight_decay), from the optimizer's."""
        return lr, weight_decay

    @classmethod
    def get_data_name(cls, settings: Mapping[str, Any]) -> str:
        """Return what `--data` stands for under these flat settings."""
        return settings["data"]

    @classmethod
    def accepts_any_size(cls, metadata: ModelMetadata) -> bool:
        """Return whether the task's models accept any input size."""
        return False

    def open_dataset(self, data: Any) -> Dataset:
        return open_data(data, self.settings.data.data_root)

    def get_val_fraction(self, dataset: Dataset) -> float:
        return self.settings.data.val_share

    def build_datasets(self, select_hold_out: HoldOutRule = lambda dataset: None) -> TrainingData:
        data = self.settings.data
        dataset = replace(self.open_dataset(data.name), groups_duplicates=data.hold_out_copies)
        if dataset.undivided is not None and (mask := select_hold_out(dataset)) is not None:
            dataset = replace(dataset, stored_held_out_mask=mask)
        return TrainingData(dataset, dataset.get_training_splits(self.get_val_fraction(dataset)))

    def compute_fingerprints(self, data: TrainingData) -> dict[str, str]:
        return {f"{name} data": split.fingerprint(quick=True) for name, split in data.splits.items()}

    @abstractmethod
    def build_model(self, data: TrainingData, context: TrainingContext) -> TaskModel: ...

    @abstractmethod
    def build_loaders(
        self, data: TrainingData, model: TaskModel, context: TrainingContext
    ) -> dict[str, BatchLoader]:
        """Return a loader for `train`, and one for each split that every epoch is tested on."""

    def build_objective(
        self,
        data: TrainingData,
        model: TaskModel,
        loaders: Mapping[str, BatchLoader],
        context: TrainingContext,
    ) -> Objective:
        return Objective(
            self.metric,
            self.losses,
            self.scores,
            lambda batch, epoch: self.build_loss_targets(model, batch, epoch),
        )

    def build_loss_targets(self, model: TaskModel, batch: Batch, epoch: int) -> torch.Tensor:
        return batch.targets

    def losses(self, outputs: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        """Return each sample's loss. The default objective needs this and `scores`."""
        raise NotImplementedError

    def scores(self, outputs: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        """Return each sample's value of `metric`."""
        raise NotImplementedError

    @classmethod
    def build_sweep_plan(cls, settings: SweepSettings) -> SweepPlan:
        degradation = settings.degradation
        plan = plan_sweep(degradation.name or (), degradation.levels, degradation.grid)
        plan.check_keeps_size()
        return plan

    @classmethod
    @abstractmethod
    def build_scorer(
        cls, models: Sequence[nn.Module], data: Any, settings: SweepSettings, compute: InferenceContext
    ) -> Scorer: ...

    def get_batching_options(self, split: str, ranks: DistributedContext) -> dict[str, Any]:
        """Return the batch size, device and sharding options for the loader of `split`."""
        optimizer = self.settings.optimizer
        micro_batch_count = 1 if split == "train" else optimizer.accumulate
        return {
            "batch_size": max(optimizer.batch_size // micro_batch_count, 1),
            "device": ranks.device,
            "rank": ranks.rank,
            "world_size": ranks.world_size,
            "allow_empty": True,
        }
