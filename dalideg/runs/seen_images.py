"""Pixel digests of the images that a run trained, validated and tested on."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from dalideg.base.errors import InputError
from dalideg.base.files import encode_json, encode_npz, read_arrays, read_json
from dalideg.data.dataset import Dataset
from dalideg.data.digests import get_pixel_digests, match_digests
from dalideg.data.split import Split
from dalideg.runs.output_directory import OutputDirectory
from dalideg.runs.run_directory import (
    HELD_OUT_FILE,
    IMAGE_DIGESTS_FILE,
    WEIGHTS_FILE,
    read_settings,
    read_weights,
)

MAX_OVERLAP_FRACTION = 0.05


class SeenImages(NamedTuple):
    trained: np.ndarray
    held_out: np.ndarray  # the test split
    validated: np.ndarray = np.zeros(0, np.uint64)

    @classmethod
    def from_splits(cls, splits: Mapping[str, Split], *ancestors: "SeenImages") -> "SeenImages":
        """Hash `splits`. `ancestors` are the records of the runs that give the initial weights or teacher."""
        digests = {name: np.unique(get_pixel_digests(split)) for name, split in splits.items()}
        trained = np.unique(np.concatenate([digests["train"], *(record.trained for record in ancestors)]))
        return cls(trained, digests["test"], digests.get("val", trained[:0]))

    def with_validation_as_training(self) -> "SeenImages":
        """Count the validation images as seen, for weights that were chosen on them."""
        return self._replace(trained=np.union1d(self.trained, self.validated))

    def write(self, directory: OutputDirectory) -> None:
        directory.write(IMAGE_DIGESTS_FILE, encode_npz(**self._asdict()))

    def find_training_duplicates(self, split: Split) -> np.ndarray:
        """Return a mask of the images in `split` whose pixels equal a training image's."""
        return match_digests(get_pixel_digests(split), self.trained)


def read_seen_images(
    run: Path, checkpoint: str, fallback_dataset: Dataset, open_dataset: Callable[[Any], Dataset]
) -> SeenImages | None:
    """Return the images that influenced a checkpoint's weights, or None if they are unknown.

    Missing digests are recomputed from the run's data or `fallback_dataset`, if either is unchanged.
    """
    settings = read_settings(run)
    is_hardened = settings.run.task == "harden"
    needs_validation = checkpoint == "best" or is_hardened
    arrays = (
        read_arrays(run / IMAGE_DIGESTS_FILE, "trained", "held_out")
        if (run / IMAGE_DIGESTS_FILE).exists()
        else None
    )
    record = arrays and SeenImages(**arrays)
    if not arrays or (needs_validation and "validated" not in arrays):
        metadata, _ = read_weights(run, "last" if (run / WEIGHTS_FILE).exists() else "best")
        for find_dataset in (lambda: open_dataset(settings.data.name), lambda: fallback_dataset):
            with suppress(InputError, OSError):
                dataset = replace(find_dataset(), groups_duplicates=settings.data.hold_out_copies)
                if record:  # only `validated` is missing: take every image outside the test split
                    digests = np.concatenate(list(map(get_pixel_digests, dataset.splits.values())))
                    if match_digests(digests, record.held_out).any():
                        record = record._replace(validated=np.setdiff1d(digests, record.held_out))
                    break
                splits = dataset.get_training_splits(settings.data.val_share)
                if (metadata.training_data or "").startswith(splits["train"].fingerprint(quick=True)):
                    record = SeenImages.from_splits(splits)
                    break
    return record.with_validation_as_training() if record and needs_validation else record or None


def write_held_out(directory: OutputDirectory, split: Split) -> None:
    directory.write(HELD_OUT_FILE, encode_json({"samples": split.keys()}))


def read_held_out(run: Path) -> dict[str, list[str]]:
    return read_json(run / HELD_OUT_FILE, "samples")


def check_overlap(split: Split, is_duplicate: np.ndarray, allow_overlap: bool) -> str:
    """Return a warning about training duplicates in `split`, or "" if there are none.

    Raises InputError if their fraction exceeds MAX_OVERLAP_FRACTION, unless `allow_overlap` is set.
    """
    if not is_duplicate.any():
        return ""
    message = (
        f"{is_duplicate.sum():,} of the {len(split):,} images of the {split.name} split "
        f"({is_duplicate.mean():.1%}) are exact copies of training images, "
        f"such as {split.location(int(is_duplicate.argmax()))}"
    )
    if is_duplicate.mean() > MAX_OVERLAP_FRACTION and not allow_overlap:
        raise InputError(f"{message}. Remove them, or add --allow_overlap to score them anyway")
    return f"{message}."
