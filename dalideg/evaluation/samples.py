"""Select the samples to score, excluding a model's training images unless they are requested."""

import hashlib
import logging
import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from dalideg.base.errors import InputError, check_integer
from dalideg.base.progress import iterate_with_progress
from dalideg.data.dataset import Dataset
from dalideg.data.digests import get_pixel_digests, match_digests
from dalideg.data.readers import resolve_data_name
from dalideg.data.split import Split
from dalideg.data.split_names import normalize_split_name
from dalideg.evaluation.settings import SampleSettings
from dalideg.kernels import rng
from dalideg.loading.cache import ImageCache
from dalideg.models.metadata import get_metadata
from dalideg.models.published import has_published_weights
from dalideg.runs import run_directory as runs
from dalideg.runs.seen_images import MAX_OVERLAP_FRACTION, check_overlap, read_held_out, read_seen_images

logger = logging.getLogger("dalideg")

DatasetOpener = Callable[[Any], Dataset]  # opens data with the reader of the model's task


class Samples(NamedTuple):
    split: Split
    summary: str = ""  # describes the source dataset
    duplicate_count: int = 0  # samples known to duplicate a training image


def select_samples(
    models: Sequence[nn.Module], data: Any, settings: SampleSettings, open_dataset: DatasetOpener
) -> Samples:
    """Return the split of `data` on which to score `models`."""
    if isinstance(settings.split, Split):
        return Samples(settings.split)
    if (metadata := get_metadata(models[0])).run_directory:
        return select_run_samples(
            Path(metadata.run_directory), data, settings, open_dataset, metadata.checkpoint or "last"
        )
    dataset = open_dataset(data)
    split_name = settings.split and normalize_split_name(settings.split)
    first_split = next(iter(dataset.splits.values()))
    # No classifier can have been trained on unlabeled data.
    is_unlabeled = first_split.is_flat_directory or not first_split.has_labels
    if (
        split_name in ("train", "all")
        or not dataset.holds_out
        or is_unlabeled
        or all(map(has_published_weights, models))
    ):
        return Samples(dataset.split(split_name), dataset.summary())
    return _select_without_training_record(dataset, split_name, settings.allow_overlap)


def _select_without_training_record(dataset: Dataset, split_name: str | None, allow_overlap: bool) -> Samples:
    """Select samples for a model that may have trained on `dataset`, but has no record of its images."""
    if dataset.undivided is not None and split_name is None:
        raise InputError(
            f"{dataset.name} has no test split, and the model may have trained on any of its images. "
            "Set split to test for the 10% that dalideg holds out, or to all if the model trained on none"
        )
    split = dataset.split(split_name)
    if "train" not in dataset.splits or dataset.undivided is not None:
        return Samples(split, dataset.summary())
    is_duplicate = match_digests(get_pixel_digests(split), get_pixel_digests(dataset.splits["train"]))
    return _validate_overlap(dataset, split, is_duplicate, allow_overlap)


def _validate_overlap(
    dataset: Dataset, split: Split, is_duplicate: np.ndarray, allow_overlap: bool
) -> Samples:
    """Return `split` as samples, after warning of or rejecting its duplicates of training images."""
    if warning := check_overlap(split, is_duplicate, allow_overlap):
        logger.warning(warning)
    return Samples(split, dataset.summary(), int(is_duplicate.sum()))


def select_run_samples(
    run_directory: Path,
    data: Any,
    settings: SampleSettings,
    open_dataset: DatasetOpener,
    checkpoint: str = "last",
) -> Samples:
    """Return the split of `data` on which to score a run, using the run's record of its training images."""
    train_settings = runs.read_settings(run_directory)
    dataset = replace(open_dataset(data), groups_duplicates=train_settings.data.hold_out_copies)
    split_name = settings.split and normalize_split_name(settings.split)
    is_path = isinstance(data, str | os.PathLike)
    is_training_path = (
        is_path and Path(resolve_data_name(data)).resolve() == Path(train_settings.data.name).resolve()
    )
    undivided = dataset.undivided
    if is_training_path and train_settings.data.val_share and split_name in ("train", "val"):
        if undivided is not None and (run_directory / runs.HELD_OUT_FILE).exists():
            dataset = replace(
                dataset,
                stored_held_out_mask=np.isin(undivided.keys(), read_held_out(run_directory)["samples"]),
            )
        split = dataset.get_training_splits(train_settings.data.val_share)[split_name]
    elif undivided is None or split_name == "all":
        split = dataset.split(split_name)
    elif split_name == "val":
        raise InputError(f"{dataset.name} has no val split, and the run was trained without val_share")
    else:
        split = undivided
    if split_name == "all" or (split_name == "train" and split is not undivided):
        return Samples(split, dataset.summary())

    if (
        split_name == "val"
        and is_training_path
        and (checkpoint == "best" or train_settings.run.task == "harden")
    ):
        logger.warning("These weights were selected on the val split, so its scores are not held-out scores.")
        return Samples(split, dataset.summary())
    seen_images = read_seen_images(run_directory, checkpoint, dataset, open_dataset)
    if seen_images is None and split is undivided and (run_directory / runs.HELD_OUT_FILE).exists():
        return Samples(
            _select_by_held_out_names(run_directory, split, split_name, is_training_path), dataset.summary()
        )
    if seen_images is None and split_name == "val":
        return Samples(split, dataset.summary())
    if seen_images is None:
        return (
            _select_without_training_record(dataset, split_name, settings.allow_overlap)
            if dataset.holds_out
            else Samples(split)
        )
    is_duplicate = seen_images.find_training_duplicates(split)
    if split is not undivided:
        return _validate_overlap(dataset, split, is_duplicate, settings.allow_overlap)

    is_held_out = match_digests(get_pixel_digests(split), seen_images.held_out) & ~is_duplicate
    if split_name == "train":
        return Samples(split.take("train", np.flatnonzero(~is_held_out)), dataset.summary())
    if is_duplicate.mean() > MAX_OVERLAP_FRACTION and is_held_out.any():  # the run's data, possibly moved
        missing_digests = np.setdiff1d(seen_images.held_out, [0, *get_pixel_digests(split)])
        if len(missing_digests):
            logger.warning(
                "%d of the images that training held out are not in %s.", len(missing_digests), dataset.name
            )
        return Samples(
            split.take(
                "held-out", np.flatnonzero(is_held_out | _find_undecodable_held_out(split, run_directory))
            ),
            dataset.summary(),
        )
    if is_duplicate.mean() > MAX_OVERLAP_FRACTION:
        return _validate_overlap(dataset, split, is_duplicate, settings.allow_overlap)
    if is_duplicate.any():
        logger.warning("Excluded %d images of %s that the run trained on.", is_duplicate.sum(), dataset.name)
        split = split.take("unseen", np.flatnonzero(~is_duplicate))
    return Samples(split, dataset.summary())


def _find_undecodable_held_out(split: Split, run_directory: Path) -> np.ndarray:
    """Return a mask of undecodable held-out files. They stay selected so that the sweep reports them."""
    is_undecodable = get_pixel_digests(split) == 0
    if not is_undecodable.any() or not (run_directory / runs.HELD_OUT_FILE).exists():
        return np.zeros(len(split), bool)
    return is_undecodable & np.isin(split.keys(), read_held_out(run_directory)["samples"])


def _select_by_held_out_names(
    run_directory: Path, undivided: Split, split_name: str | None, is_training_path: bool
) -> Split:
    """Select from `undivided` by the held-out file, for a run without pixel digests.

    That file lists the held-out samples' names, and byte hashes of up to 1,000 training samples.
    """
    record = read_held_out(run_directory)
    is_held_out = np.isin(undivided.keys(), record["samples"])
    if split_name == "train":
        return undivided.take("train", np.flatnonzero(~is_held_out))
    hashes = [
        _hash_sample_bytes(undivided, sample_id)
        for sample_id in iterate_with_progress(range(len(undivided)), "Looking for training images")
    ]
    is_trained_on = np.isin(hashes, record.get("trained_on", []))
    if not is_trained_on.any() and not is_training_path and not is_held_out.any():
        return undivided
    if not is_trained_on.any() or not is_held_out.any() or (is_trained_on & is_held_out).any():
        raise InputError(
            "the data has changed, and this run does not record enough to separate training and held-out "
            "images; pass the original data, or --split all if the run trained on none of these"
        )
    return undivided.take("held-out", np.flatnonzero(is_held_out))


def _hash_sample_bytes(split: Split, sample_id: int) -> str:
    try:
        return hashlib.sha256(bytes(split.read(sample_id))).hexdigest()[:16]
    except OSError:
        return ""


def sample_stratified_ids(samples: Split, limit: int | None, seed: int) -> np.ndarray:
    """Return the sorted ids of `limit` random samples, stratified by class (largest remainder method)."""
    ids = np.arange(len(samples))
    if limit is None:
        return ids
    check_integer("limit", limit)
    order = rng.random_permutation(len(samples), seed, rng.SHUFFLE, 0)
    ids_by_class = order[np.argsort(samples.labels[order], kind="stable")]
    labels = samples.labels[ids_by_class]
    counts = np.bincount(samples.labels)
    quotas, remainders = np.divmod(counts * min(limit, len(ids)), len(ids))
    tie_breakers = rng.random_permutation(len(counts), seed, rng.SHUFFLE, 1)
    quotas[np.lexsort((tie_breakers, -remainders))[: min(limit, len(ids)) - quotas.sum()]] += 1
    return np.sort(ids_by_class[ids - (np.cumsum(counts) - counts)[labels] < quotas[labels]])


def open_image_stream(split: Split, device: torch.device, settings: SampleSettings) -> ImageCache:
    """Return the images of `split` on `device`, uncached, since a sweep reads each of them once."""
    return ImageCache(split, device, settings.on_bad or "error", cache_gb=0, decoder=settings.decoder)
