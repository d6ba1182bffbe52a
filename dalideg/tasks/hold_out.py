"""Keep a run's test images disjoint from the images that it or its ancestor runs trained on."""

import logging
from pathlib import Path

import numpy as np

from dalideg.data.dataset import HELD_OUT_FRACTION, Dataset
from dalideg.data.digests import get_pixel_digests, match_digests
from dalideg.data.readers import open_data
from dalideg.runs import run_directory as runs
from dalideg.runs.seen_images import SeenImages, check_overlap, read_held_out, read_seen_images
from dalideg.tasks.task import Task, TrainingData

logger = logging.getLogger("dalideg")


def _read_ancestors(task: Task, dataset: Dataset) -> list[SeenImages]:
    """Return the records of the runs that give this one its initial weights or its teacher."""
    model = task.settings.model
    checkpoints = {Path(name): "last" for name in (model.init, model.teacher) if name}
    if model.weights:
        checkpoints[Path(model.weights).parent] = (
            "best" if runs.BEST_WEIGHTS_FILE in model.weights else "last"
        )
    records = (
        read_seen_images(run, checkpoint, dataset, open_data)
        for run, checkpoint in checkpoints.items()
        if (run / runs.IMAGE_DIGESTS_FILE).exists() or (run / runs.STATE_FILE).exists()
    )
    return list(filter(None, records))


def select_hold_out(task: Task, resumed_run: Path | None, dataset: Dataset) -> np.ndarray | None:
    """Return the mask of test images in undivided data, or None for the usual choice."""
    (split,) = dataset.splits.values()
    if resumed_run and (resumed_run / runs.HELD_OUT_FILE).exists():
        mask = np.isin(split.keys(), read_held_out(resumed_run)["samples"])
        return mask if mask.any() else None
    ancestors = _read_ancestors(task, dataset)
    is_trained = np.any([ancestor.find_training_duplicates(split) for ancestor in ancestors], axis=0)
    if not is_trained.any():
        return None
    was_held_out = match_digests(
        get_pixel_digests(split), np.concatenate([ancestor.held_out for ancestor in ancestors])
    )
    mask = (was_held_out | dataset.select_held_out(split, HELD_OUT_FRACTION)) & ~is_trained
    return mask if mask.any() else None


def record_seen_images(task: Task, data: TrainingData) -> SeenImages:
    """Return a new run's record, after checking the splits that it scores against it."""
    seen_images = SeenImages.from_splits(data.splits, *_read_ancestors(task, data.dataset))
    if task.validation_selects_weights:
        seen_images = seen_images.with_validation_as_training()
    for name in data.splits.keys() & ({"test"} if task.validation_selects_weights else {"val", "test"}):
        split = data.splits[name]
        if warning := check_overlap(
            split, seen_images.find_training_duplicates(split), task.settings.data.allow_overlap
        ):
            logger.warning(warning)
    return seen_images
