"""A dataset's classes and splits, and the hold-out for data that has no test split."""

import hashlib
import logging
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from dalideg.base.errors import InputError
from dalideg.data.digests import get_pixel_digests, match_digests
from dalideg.data.split import Split
from dalideg.data.split_names import normalize_split_name

logger = logging.getLogger("dalideg")

HELD_OUT_FRACTION = 0.1
MAX_CLASS_INDEX = 99_999


@dataclass(frozen=True, eq=False)
class Dataset:
    name: str
    splits: Mapping[str, Split]  # a subset of train, val and test, or only "all"
    mirrorable: bool = True  # whether a horizontal flip preserves the class
    holds_out: bool = True  # False for an (images, labels) pair, which serves as any split
    groups_duplicates: bool = True  # whether duplicates of a held-out image are also held out
    stored_held_out_mask: np.ndarray | None = None  # overrides the computed hold-out

    @property
    def classes(self) -> tuple[str, ...]:
        return next(iter(self.splits.values())).classes

    def replace_split_fields(self, **fields: Any) -> "Dataset":
        return replace(self, splits={name: replace(split, **fields) for name, split in self.splits.items()})

    def summary(self) -> str:
        """Return a one-line description of the splits and classes."""
        counts = ", ".join(f"{name} {len(split):,}" for name, split in self.splits.items())
        used_labels = np.unique(np.concatenate([split.labels for split in self.splits.values()]))
        names = ", ".join(
            [ascii(self.classes[label])[1:-1] for label in used_labels[:4]] + ["..."] * (len(used_labels) > 4)
        )
        classes = f"; {len(used_labels):,} classes ({names})" if len(used_labels) > 1 else ""
        classes += "" if next(iter(self.splits.values())).has_labels else "; no labels"
        source = next(iter(self.splits.values())).source
        pack_note = "" if "pack" not in source.notes else " (a pack)"
        if source.short_side:
            pack_note = f" (a pack, shrunk to a shorter side of {source.short_side} px)"
        return f"Data: {self.name}{pack_note}; images: {counts}{classes}"

    @property
    def undivided(self) -> Split | None:
        """Return the only split if the data has no val or test split, otherwise None."""
        if "val" in self.splits or "test" in self.splits:
            return None
        return next(iter(self.splits.values()))

    def split(self, name: str | None = None) -> Split:
        """Return the split `name`. None selects test, then val, then all samples.

        For undivided data, `train` and `test` are the two parts of a deterministic hold-out.
        """
        name = None if name is None else normalize_split_name(name)
        all_samples = self.undivided
        if all_samples is not None:
            if name in (None, "all") or not self.holds_out:
                return all_samples
            if name == "train":
                return all_samples.take("train", np.flatnonzero(~self.held_out))
            return all_samples.take("held-out", np.flatnonzero(self.held_out))
        for candidate in ("test", "val") if name is None or name == "test" else (name,):
            if candidate in self.splits:
                return self.splits[candidate]
        raise InputError(f"{self.name} has no {name} split; it has {' and '.join(self.splits)}")

    def get_training_splits(self, val_share: float = 0) -> dict[str, Split]:
        """Return `train`, `test` and optionally `val`. Without a test split, `val` serves as `test`."""
        splits = {"train": self.split("train"), "test": self.split("test")}
        if self.undivided is None:
            self._check_test_classes(splits["train"], splits["test"])
        if {"val", "test"} <= self.splits.keys():
            if val_share:
                raise InputError(f"{self.name} has a val split, so val_share must be 0; got {val_share}")
            splits["val"] = self.splits["val"]
        elif val_share:
            training = splits["train"]
            selected = self.select_held_out(training, val_share)
            if selected.all():
                raise InputError(f"val_share {val_share} leaves nothing of {self.name} to train on")
            splits["val"] = training.take("val", np.flatnonzero(selected))
            splits["train"] = training.take("train", np.flatnonzero(~selected))
        return splits

    def _check_test_classes(self, training: Split, test: Split) -> None:
        untrained = [test.classes[label] for label in np.setdiff1d(test.labels, training.labels)]
        examples = ", ".join(map(repr, untrained[:5]))
        if len(untrained) == len(np.unique(test.labels)):
            raise InputError(
                f"no class of {self.name}'s {test.name} split is in its train split, such as {examples}"
            )
        if untrained:
            logger.warning(
                "%d classes of the %s split have no training images: %s.", len(untrained), test.name, examples
            )

    @cached_property
    def held_out(self) -> np.ndarray:
        """Return a mask of the undivided samples that are excluded from training."""
        (all_samples,) = self.splits.values()
        if len(all_samples) < 2:
            raise InputError(f"{self.name} has one image, which leaves none to test on")
        mask = (
            self.select_held_out(all_samples, HELD_OUT_FRACTION)
            if self.stored_held_out_mask is None
            else self.stored_held_out_mask
        )
        if mask.all():
            raise InputError(f"the images of {self.name} are all identical, which leaves none to train on")
        logger.warning(
            "%s has no test split, so %d of its %d images are held out of training, as split 'test'.",
            self.name,
            mask.sum(),
            len(all_samples),
        )
        return mask

    def select_held_out(self, split: Split, fraction: float) -> np.ndarray:
        """Return a mask of `fraction` of `split`, plus duplicates, which would otherwise leak."""
        selected = compute_held_out_mask(split, fraction)
        if not self.groups_duplicates:
            return selected
        digests = get_pixel_digests(split)
        return selected | match_digests(digests, digests[selected])


def compute_held_out_mask(split: Split, fraction: float = HELD_OUT_FRACTION) -> np.ndarray:
    """Return a stratified mask of `fraction` of the samples, selected by a hash of their keys.

    The selection is independent of the seed, and nearly unchanged by adding an image.
    """
    labels = split.labels
    hashes = b"".join(hashlib.sha256(os.fsencode(key)).digest()[:8] for key in split.keys())  # noqa: SIM118
    shuffled = np.argsort(np.frombuffer(hashes, "<u8"), kind="stable")
    grouped = shuffled[np.argsort(labels[shuffled], kind="stable")]
    counts = np.bincount(labels)
    ranks = np.empty(len(labels))
    ranks[grouped] = np.arange(len(labels)) - (np.cumsum(counts) - counts)[labels[grouped]]
    # A class's last image is selected only when every class is down to one image.
    priority = (ranks + 0.5) / counts[labels] + (ranks == counts[labels] - 1)
    selected = shuffled[
        np.argsort(priority[shuffled], kind="stable")[: max(round(fraction * len(labels)), 1)]
    ]
    mask = np.zeros(len(labels), bool)
    mask[selected] = True
    return mask


def make_numbered_classes(count: int) -> tuple[str, ...]:
    return tuple(map(str, range(count)))


def is_numbered(classes: Sequence[str]) -> bool:
    return tuple(classes) == make_numbered_classes(len(classes))
