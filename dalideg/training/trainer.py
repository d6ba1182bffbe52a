"""`Trainer`: the optimizer step, the training and evaluation loops, and their state."""

import math
import time
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.parallel import DistributedDataParallel

from dalideg.base.distributed import DistributedContext
from dalideg.base.errors import InputError
from dalideg.base.precision import autocast
from dalideg.base.progress import track_progress
from dalideg.loading.batches import BatchLoader
from dalideg.models.graphs.function import GraphedFunction
from dalideg.models.outputs import get_main_output
from dalideg.runs.settings import TrainSettings
from dalideg.training.freezing import ALL_NORMS, freeze_modules
from dalideg.training.objective import ModelWithLoss, Objective, StepInputs
from dalideg.training.optimizers import (
    compute_learning_rate,
    create_optimizer,
    load_optimizer_state,
    set_learning_rate,
)
from dalideg.training.seeding import seed_generators
from dalideg.training.state import Progress, TrainerState

LOSS_READ_INTERVAL_SECONDS = 2.0


class _AsyncReader:
    """Reads a tensor on the host without waiting for the device."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self._tensor = tensor
        self._values = [0.0] * len(tensor)
        self._pending: tuple[torch.Tensor, torch.cuda.Event] | None = None

    def read_latest(self) -> list[float]:
        """Return the values of the last copy that has completed, and start another copy."""
        if not self._tensor.is_cuda:
            return self._tensor.tolist()
        if self._pending is None or self._pending[1].query():
            self._values = self._pending[0].tolist() if self._pending else self._values
            copy = self._tensor.to("cpu", non_blocking=True)
            self._pending = copy, torch.cuda.current_stream(self._tensor.device).record_event()
        return self._values


class Trainer:
    def __init__(
        self,
        model: nn.Module,
        objective: Objective,
        settings: TrainSettings,
        ranks: DistributedContext,
        precision: str,
        freezes_norms: bool = False,
    ) -> None:
        self.model = model
        self.objective = objective
        self.settings = settings
        self.ranks = ranks
        self.precision = precision
        self.device = device = ranks.device
        frozen_names = [*(settings.model.freeze or ()), *[ALL_NORMS] * freezes_norms]
        self._frozen_norms = freeze_modules(model, frozen_names)
        self.optimizer = create_optimizer(model, settings.optimizer, device)
        self.scaler = torch.amp.GradScaler(device.type, enabled=precision == "fp16")
        self.ema: Any = None
        if settings.optimizer.ema:
            from timm.utils import ModelEmaV3

            self.ema = ModelEmaV3(model, settings.optimizer.ema, use_warmup=True)
        models = (model, self.ema.module) if self.ema else (model,)
        self._progressive_modules: list[Any] = [
            module for network in models for module in network.modules() if hasattr(module, "set_progress")
        ]
        self._set_training_progress(0)
        model_with_loss = ModelWithLoss(model, objective)
        self._ddp_model: Any = None
        if ranks.world_size > 1:
            # This also keeps the gradient buckets fixed, so that a resumed run sums in the same order.
            self._ddp_model = DistributedDataParallel(model_with_loss, find_unused_parameters=True)
        self._forward: Any = self._ddp_model or model_with_loss
        if settings.run.compile:
            if self._progressive_modules:  # each stage of a progressive model triggers a recompilation
                torch._dynamo.config.recompile_limit = 64
            self._forward = torch.compile(self._forward, dynamic=False)
        self.graphed_step = GraphedFunction(
            self._run_step,
            model_with_loss,
            device,
            settings.run.cuda_graph,
            "the training step",
            self._list_optimizer_tensors,
        )
        if self._progressive_modules:
            self.graphed_step.disable("the model changes with the training progress")
        if precision == "fp16" and not getattr(self.optimizer, "_step_supports_amp_scaling", False):
            self.graphed_step.disable(f"{settings.optimizer.name} reads fp16's overflow flag on the host")
        if self._ddp_model:
            self.graphed_step.disable("DDP overlaps its gradient reduction with the eager backward pass")
        self._graphed_test = GraphedFunction(
            self._compute_test_totals,
            ModelWithLoss(self.eval_model, objective),
            device,
            bool(settings.run.cuda_graph) and "auto",
            "the test pass",
        )
        self.epoch = 0
        self._begin_epoch()

    @property
    def eval_model(self) -> nn.Module:
        """The model that is evaluated and saved: the moving average, if there is one."""
        return self.ema.module if self.ema else self.model

    @property
    def is_finished(self) -> bool:
        return self.epoch == self.settings.optimizer.epochs

    def _list_training_norms(self) -> list[nn.Module]:
        return [
            module for module in self.model.modules() if isinstance(module, _BatchNorm) and module.training
        ]

    def _begin_epoch(self) -> None:
        self.batch = 0
        self._seconds = 0.0
        self._data_wait_seconds = 0.0
        self._totals = torch.zeros(3, dtype=torch.float64, device=self.device)  # loss, score, samples

    def train_epoch(self, loader: BatchLoader, after_step: Callable[[], None]) -> dict[str, float]:
        """Train on the remaining batches of the current epoch. Return its row of log.csv."""
        self.model.train()
        for norm in self._frozen_norms:
            norm.eval()
        loader.seek(self.epoch, self.batch)
        loss_text = ""
        loss_reader = _AsyncReader(self._totals)
        first_batch = self.batch
        title = f"Epoch {self.epoch + 1}/{self.settings.optimizer.epochs}"
        request_time = loss_read_time = time.perf_counter()
        later_sample_count = loader.count * (self.settings.optimizer.epochs - self.epoch - 1)
        with track_progress(
            title, sum(loader.batch_sizes[self.batch :]), later=later_sample_count
        ) as advance:
            for batch in loader.batches(self.objective.needs_clean_view):
                self._data_wait_seconds += time.perf_counter() - request_time
                self.batch = loader.batches_done
                step = self.epoch * len(loader) + self.batch - 1
                batch_size = loader.batch_sizes[self.batch - 1]
                # A replayed step draws only from the device's generator.
                seeds_host = self.objective.needs_host_generators or not self.graphed_step.is_replaying
                seed_generators(self.device, (self.settings.run.seed, step, self.ranks.rank), seeds_host)
                self._set_training_progress(step / (self.settings.optimizer.epochs * len(loader)))
                inputs = self.objective.prepare_step(batch, self.epoch)
                if self.batch == first_batch + 1:  # an objective may depend on the epoch
                    self.graphed_step.check_host_state()
                self.step(
                    inputs, batch_size, compute_learning_rate(self.settings.optimizer, step, len(loader))
                )
                if self.ema:
                    self.ema.update(self.model, step + 1)
                if request_time - loss_read_time > LOSS_READ_INTERVAL_SECONDS:
                    loss, _, sample_count = loss_reader.read_latest()
                    loss_text = f"loss {self._check_finite(loss) / sample_count:.3f}" if sample_count else ""
                    loss_read_time = request_time
                advance(batch_size, loss_text)
                self._seconds += time.perf_counter() - request_time
                after_step()
                request_time = time.perf_counter()
        self._set_training_progress(
            ((self.epoch + 1) * len(loader) - 1) / (self.settings.optimizer.epochs * len(loader))
        )
        loss, score, sample_count = self.ranks.all_reduce_sum(self._totals).tolist()
        seconds = self._seconds = self._seconds + time.perf_counter() - request_time
        return {
            "epoch": self.epoch + 1,
            "n": int(sample_count),
            "lr": compute_learning_rate(
                self.settings.optimizer, (self.epoch + 1) * len(loader) - 1, len(loader)
            ),
            "train_loss": self._check_finite(loss) / max(sample_count, 1),
            f"train_{self.objective.metric}": score / max(sample_count, 1),
            "seconds": round(seconds, 3),
            "data_wait_seconds": round(self._data_wait_seconds, 3),
            "images_per_second": round(sample_count / seconds, 1),
        }

    def _set_training_progress(self, fraction: float) -> None:
        for module in self._progressive_modules:
            module.set_progress(fraction)

    def end_epoch(self) -> None:
        self.epoch += 1
        self._begin_epoch()

    def step(self, inputs: StepInputs, global_batch_size: int, lr: float) -> None:
        """Run one optimizer step on this rank's shard of a batch of `global_batch_size` samples."""
        set_learning_rate(self.optimizer, lr)
        self._totals += self.graphed_step(global_batch_size, *inputs)

    def _run_step(self, global_batch_size: int, *tensors: Any) -> torch.Tensor:
        """Update the weights from the fields of StepInputs. Return the sums of loss, score and samples."""
        inputs = StepInputs(*tensors)
        totals = torch.zeros_like(self._totals)
        self.optimizer.zero_grad()
        micro_batch_count = min(self.settings.optimizer.accumulate, max(len(inputs.images), 1))
        for number, micro_batch in enumerate(inputs.split(micro_batch_count), 1):
            sample_count = len(micro_batch.images)
            with (
                self._ddp_model.no_sync() if self._ddp_model and number < micro_batch_count else nullcontext()
            ):
                with autocast(self.device, self.precision):
                    outputs, losses = (self._forward if sample_count > 1 else self._forward_small_batch)(
                        micro_batch
                    )
                loss = losses.float().sum()
                # DDP averages gradients over the ranks.
                self.scaler.scale(loss * (self.ranks.world_size / global_batch_size)).backward()
            if sample_count:
                score = self.objective.compute_scores(outputs.detach(), micro_batch.metric_targets).sum()
                totals += torch.stack([loss.detach(), score, loss.new_full((), sample_count)])
        self._apply_gradients()
        return totals

    def _apply_gradients(self) -> None:
        try:
            if self.settings.optimizer.clip_norm:
                self.scaler.unscale_(self.optimizer)
                nn.utils.clip_grad_norm_(self.model.parameters(), self.settings.optimizer.clip_norm)
            self.scaler.step(self.optimizer)
            self.scaler.update()
        except Exception:  # eager steps follow a failed capture, and must not find the scaler in mid-step
            vars(self.scaler).get("_per_optimizer_states", {}).clear()
            for name in ("grad_scale", "found_inf"):
                vars(self.optimizer).pop(name, None)
            raise

    def _list_optimizer_tensors(self) -> list[torch.Tensor]:
        states = [*self.optimizer.state.values(), vars(self.scaler)]
        return [value for state in states for value in state.values() if isinstance(value, torch.Tensor)]

    def _forward_small_batch(self, inputs: StepInputs) -> list[torch.Tensor]:
        """Run a batch of at most one image, with batch norms in eval mode.

        An empty batch is replaced by one zero image, since every rank must join the gradient reduction.
        """
        norms = self._list_training_norms()
        for norm in norms:
            norm.eval()
        try:
            results = self._forward(
                inputs.map_tensors(
                    lambda tensor: tensor if len(tensor) else tensor.new_zeros(1, *tensor.shape[1:])
                )
            )
        finally:
            for norm in norms:
                norm.train()
        return [result[: len(inputs.images)] for result in results]

    @torch.no_grad()
    def evaluate(
        self, split_name: str, loader: BatchLoader, after_step: Callable[[], None]
    ) -> tuple[float, float]:
        """Return the mean loss and the mean metric over `loader`."""
        self.ranks.broadcast_buffers(self.eval_model.eval())
        self._graphed_test.check_host_state()
        # A graph's memory could be what an eager training step needs.
        compute_totals = self._graphed_test if self.graphed_step.is_replaying else self._compute_test_totals
        totals = torch.zeros(3, dtype=torch.float64, device=self.device)
        with track_progress("Testing", loader.count) as advance:
            for batch in loader.batches(self.objective.needs_clean_view):
                if len(batch.ids):
                    with autocast(self.device, self.precision):
                        targets = self.objective.get_test_targets(batch, split_name)
                    totals[:2] += compute_totals(batch.images, targets)
                    totals[2] += len(targets)
                advance(loader.batch_sizes[loader.batches_done - 1])
                after_step()
        loss, score, sample_count = self.ranks.all_reduce_sum(totals).tolist()
        loader.split.check_has_valid_images(sample_count)
        return self._check_finite(loss) / sample_count, score / sample_count

    def _compute_test_totals(self, images: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        """Return the sums of the losses and of the scores."""
        with autocast(self.device, self.precision):
            outputs = get_main_output(self.eval_model(images))
        results = (
            self.objective.compute_losses(outputs, targets),
            self.objective.compute_scores(outputs, targets),
        )
        return torch.stack(results).sum(1, dtype=torch.float64)

    def _check_finite(self, loss: float) -> float:
        if not math.isfinite(loss):
            raise InputError(
                f"the loss stopped being finite in epoch {self.epoch + 1}; try a lower --lr or --precision 32"
            )
        return loss

    def _get_stateful_components(self) -> dict[str, Any]:
        components = {"model": self.model, "optimizer": self.optimizer, "scaler": self.scaler}
        return components | ({"average": self.ema.module} if self.ema else {})

    def state_dict(self) -> TrainerState:
        """Return the state. Every rank must call this. A non-finite loss raises, to keep the last state."""
        totals = self.ranks.all_reduce_sum(self._totals)
        self._check_finite(totals[0].item())
        return TrainerState(
            progress=Progress(self.epoch, self.batch, self._seconds, self._data_wait_seconds),
            totals=totals,
            **{name: component.state_dict() for name, component in self._get_stateful_components().items()},
        )

    def load_state_dict(self, state: TrainerState) -> None:
        for name, component in self._get_stateful_components().items():
            if component is self.optimizer:
                load_optimizer_state(component, state.optimizer)
            else:
                component.load_state_dict(getattr(state, name))
        self.epoch, self.batch = state.progress.epoch, state.progress.batch
        self._seconds, self._data_wait_seconds = state.progress.seconds, state.progress.data_wait_seconds
        if self.ranks.is_main_process:
            self._totals.copy_(state.totals)
