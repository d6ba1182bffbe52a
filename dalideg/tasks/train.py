"""Run a training job: from settings to a run directory."""

import os
import re
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from dalideg.base import signals
from dalideg.base.distributed import DistributedContext, init_distributed
from dalideg.base.errors import InputError
from dalideg.base.outputs import get_runs_directory
from dalideg.base.plugins import get_absolute_path
from dalideg.base.precision import resolve_precision
from dalideg.base.settings import flatten_settings, replace_settings
from dalideg.base.trust import record_trusted_files
from dalideg.data.readers import list_data_directories, resolve_data_name
from dalideg.data.readers.downloads import resolve_data_root
from dalideg.degradations.registry import DEGRADATIONS
from dalideg.degradations.replay import load_replay
from dalideg.degradations.syntax import REPLAY_PREFIX, list_step_names, make_replay_paths_absolute
from dalideg.loading.loader import Loader
from dalideg.models.sources.user_file import resolve_model_name
from dalideg.runs import run_directory as runs
from dalideg.runs.migrations import migrate_run_identity
from dalideg.runs.output_directory import OutputDirectory
from dalideg.runs.seen_images import write_held_out
from dalideg.runs.settings import MUTABLE_ON_RESUME, TrainSettings
from dalideg.tasks import find_task
from dalideg.tasks.hold_out import record_seen_images, select_hold_out
from dalideg.tasks.task import Task, TrainingContext, TrainingData
from dalideg.training.checkpoints import Checkpointer, check_resume_compatible
from dalideg.training.fit import fit
from dalideg.training.state import RunState, read_state
from dalideg.training.trackers import check_trackers, list_tracker_names, open_trackers
from dalideg.training.trainer import Trainer


def run_training(requested: TrainSettings) -> Path:
    """Train or resume, and return the run directory. Every check comes before that directory is made."""
    with init_distributed(requested.run.device) as ranks, ExitStack() as stack:
        requested = _broadcast_settings(resolve_paths(requested), ranks)
        tracker_names = list_tracker_names(requested) if ranks.is_main_process else []
        check_trackers(tracker_names)
        task = ranks.run_main_first(lambda: find_task(requested.run.task)(requested))
        settings = task.settings
        path = Path(settings.run.out or get_default_directory(settings))
        is_existing, state = ranks.run_on_main(lambda: _open_run(OutputDirectory(path), settings, stack))
        directory = OutputDirectory(
            path, () if is_existing else list_data_directories(settings.data.name, settings.data.data_root)
        )
        context = TrainingContext(
            ranks, _resolve_precision(settings, ranks, state), state.model_metadata if state else None
        )

        data = ranks.run_main_first(
            lambda: task.build_datasets(partial(select_hold_out, task, path if is_existing else None))
        )
        ranks.log(data.dataset.summary())
        identity = _compute_identity(task, data, context)
        if state:
            check_resume_compatible(path, migrate_run_identity(state.identity, identity), identity)
        seen_images = None if state else ranks.run_on_main(lambda: record_seen_images(task, data))
        _configure_torch(settings, ranks, state)
        model = task.build_model(data, context)
        loaders = task.build_loaders(data, model, context)
        metadata = replace(model.metadata, model=settings.model.name, training_data=identity["train data"])
        if isinstance(loader := loaders["train"], Loader):
            metadata = metadata.with_normalization(loader.mean, loader.std)
        objective = task.build_objective(data, model._replace(metadata=metadata), loaders, context)
        trainer = Trainer(model.module, objective, settings, ranks, context.precision, metadata.frozen_norms)

        if ranks.is_main_process:
            if not is_existing:
                stack.enter_context(directory.lock())
                runs.check_no_existing_run(directory)
            runs.write_settings(directory, settings)  # also on resuming, since the data may have moved
            if seen_images:
                seen_images.write(directory)
                if data.dataset.undivided is not None:
                    write_held_out(directory, data.splits["test"])
        record_trusted_files(runs.list_code_files(flatten_settings(settings)))
        trackers = stack.enter_context(
            open_trackers(directory, tracker_names, runs.get_stored_settings(settings))
        )
        received_signals = stack.enter_context(signals.defer_termination())
        checkpointer = Checkpointer(
            directory, trainer, loaders.values(), metadata, identity, received_signals, trackers
        )
        if state:
            checkpointer.restore(state)
        ranks.log(_describe_job(trainer, model.summary))
        fit(trainer, loaders, checkpointer)
        ranks.log(f"Saved {directory.path}")
    return directory.path


def _broadcast_settings(settings: TrainSettings, ranks: DistributedContext) -> TrainSettings:
    """Return rank 0's settings, which may come from a config.yaml that only it can read.

    Each machine keeps its local paths, and executes only the Python files that its settings name.
    """
    local, main = flatten_settings(settings), flatten_settings(ranks.run_on_main(lambda: settings))
    if [Path(name).name for name in runs.list_code_files(local)] != [
        Path(name).name for name in runs.list_code_files(main)
    ]:
        raise InputError(
            f"rank 0 runs the Python files {runs.list_code_files(main)}; name the same on every machine"
        )
    paths = {
        "data",
        "data_root",
        "out",
        "plugin",
        "transform",
        *(name for name in ("model", "teacher", "init", "weights") if os.path.isabs(local[name] or "")),
    }
    return replace_settings(
        settings, **{name: value for name, value in main.items() if name not in paths or not local[name]}
    )


def _open_run(
    directory: OutputDirectory, settings: TrainSettings, locks: ExitStack
) -> tuple[bool, RunState | None]:
    """Return whether there is a run to resume, and its last state. Lock it if there is."""
    if not (settings.run.resume and (directory / runs.CONFIG_FILE).exists()):
        runs.check_no_existing_run(directory)
        return False, None
    locks.enter_context(directory.lock())
    immutable_settings = {
        name: value for name, value in flatten_settings(settings).items() if name not in MUTABLE_ON_RESUME
    }
    check_resume_compatible(
        directory.path, flatten_settings(runs.read_settings(directory.path)), immutable_settings
    )
    state = read_state(directory.path)
    if state is None and (directory / runs.WEIGHTS_FILE).exists():
        raise InputError(f"{directory.path} has finished, and has no {runs.STATE_FILE} to resume from")
    return True, state


def _resolve_precision(settings: TrainSettings, ranks: DistributedContext, state: RunState | None) -> str:
    previous = state.identity if state else {}
    if settings.run.precision == "auto" and previous.get("device") == ranks.device.type:
        return resolve_precision(previous.get("precision", "auto"), ranks.device)
    return resolve_precision(settings.run.precision, ranks.device)


def _compute_identity(task: Task, data: TrainingData, context: TrainingContext) -> dict[str, Any]:
    """Return what must be the same on every rank, and on resuming."""
    ranks = context.ranks
    identity = {"ranks": ranks.world_size, "device": ranks.device.type, "precision": context.precision}
    identity |= task.compute_fingerprints(data)
    for name in list_step_names(task.settings.degradation.name):
        if name in DEGRADATIONS and DEGRADATIONS[name].digest:
            identity[f"{name} filter's data"] = DEGRADATIONS[name].digest
        elif name.startswith(REPLAY_PREFIX):
            identity[f"{name} levels"] = load_replay(name).digest
    identities = ranks.all_gather(identity)
    for rank, rank_identity in enumerate(identities):
        if differences := [
            name
            for name in identities[0] | rank_identity
            if rank_identity.get(name) != identities[0].get(name)
        ]:
            raise InputError(f"rank {rank} differs from rank 0 in its {' and '.join(differences)}")
    return identity


def get_default_directory(settings: TrainSettings) -> Path:
    parts = (
        Path(settings.data.name).absolute().stem,
        Path(settings.model.name.partition(":")[0]).name.removesuffix(".py"),
        settings.degradation.name,
        settings.degradation.method,
        f"seed{settings.run.seed}",
    )
    return get_runs_directory() / re.sub(r"[^\w.-]+", "_", "-".join(parts))


def resolve_paths(settings: TrainSettings) -> TrainSettings:
    """Make paths absolute, so that the stored settings work from anywhere."""
    data = settings.data
    plugins = settings.degradation.plugin
    teacher = settings.model.teacher
    return replace_settings(
        settings,
        data=resolve_data_name(data.name),
        data_root=data.data_root and str(resolve_data_root(data.data_root).absolute()),
        degradation=make_replay_paths_absolute(settings.degradation.name),
        plugin=plugins and list(map(get_absolute_path, plugins)),
        model=resolve_model_name(settings.model.name),
        init=settings.model.init and get_absolute_path(settings.model.init),
        weights=settings.model.weights and get_absolute_path(settings.model.weights),
        teacher=teacher
        and (get_absolute_path(teacher) if os.path.exists(teacher) else resolve_model_name(teacher)),
        transform=settings.degradation.transform and resolve_model_name(settings.degradation.transform),
    )


def _configure_torch(settings: TrainSettings, ranks: DistributedContext, state: RunState | None) -> None:
    torch.manual_seed(settings.run.seed)
    deterministic = settings.run.deterministic
    torch.backends.cudnn.benchmark = not deterministic
    if deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    if deterministic != torch.are_deterministic_algorithms_enabled():
        torch.use_deterministic_algorithms(deterministic)
    if state and ranks.device.type == "cpu":
        torch.set_num_threads(state.thread_count)  # the number of threads sets the order of sums


def _describe_job(trainer: Trainer, summary: str) -> str:
    if trainer.is_finished:
        return "This run has already finished."
    settings = trainer.settings
    resumed = (
        f", from batch {trainer.batch} of epoch {trainer.epoch + 1}" if trainer.epoch or trainer.batch else ""
    )
    return (
        f"Training {settings.model.name} for {settings.optimizer.epochs} epochs on {summary}: "
        f"{settings.degradation.method}, {settings.degradation.name}, "
        f"{trainer.ranks.world_size} x {trainer.ranks.device.type}, precision {trainer.precision}{resumed}"
    )
