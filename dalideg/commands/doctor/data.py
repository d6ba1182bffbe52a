"""Validate a data set before training on it."""

import logging
from collections import Counter

import numpy as np
import torch

from dalideg.base.errors import InputError
from dalideg.base.progress import track_progress
from dalideg.data.dataset import Dataset
from dalideg.data.digests import get_pixel_digests, match_digests
from dalideg.loading.cache import ImageCache
from dalideg.runs.seen_images import check_overlap


def check_data(dataset: Dataset, device: torch.device) -> None:
    """Decode every image, and print sizes, class counts and duplicates. Raise InputError for bad files."""
    logging.getLogger("dalideg.skipped").disabled = True  # they are listed below
    print(dataset.summary())
    for data_source in {split.source for split in dataset.splits.values()}:
        data_source.verify()
    classes = dataset.classes
    counts: dict[str, np.ndarray] = {}
    bad_files: dict[str, str] = {}
    for name, split in dataset.splits.items():
        source = ImageCache(split, device, "skip", cache_gb=0)
        sizes = Counter[tuple[int, int]]()
        counts[name] = np.zeros(len(classes), int)
        with track_progress(f"Checking {name}", len(split)) as advance:
            for batch in source.iterate_decoded([np.arange(len(split))]):
                sizes.update((image.shape[1], image.shape[0]) for image in batch.images)
                counts[name] += np.bincount(split.labels[batch.ids], minlength=len(classes))
                advance(len(batch.ids))
        bad_files |= source.bad_files
        print(
            f"{name}: {sizes.total():,} good images and {len(source.bad_files):,} bad. "
            f"{_describe_sizes(sizes)}"
        )

    for name, split in dataset.splits.items():
        if name != "train" and "train" in dataset.splits:
            duplicates = match_digests(get_pixel_digests(split), get_pixel_digests(dataset.splits["train"]))
            print(
                check_overlap(split, duplicates, allow_overlap=True)
                or f"No {name} image is a copy of a training image."
            )

    width = max(map(len, ("class", *classes)))
    print(f"\n{'class':{width}}" + "".join(f"{name:>10}" for name in counts))
    used_labels = np.unique(np.concatenate([split.labels for split in dataset.splits.values()]))
    for label, name in ((label, classes[label]) for label in used_labels):
        print(f"{name:{width}}" + "".join(f"{split[label]:>10,}" for split in counts.values()))
    if bad_files:
        print(
            "\nBad files:",
            *(f"{path}: {message}" for path, message in sorted(bad_files.items())),
            sep="\n",
            flush=True,
        )
        raise InputError(f"{len(bad_files):,} of the files are bad; repair them, or train with --on_bad skip")


def _describe_sizes(sizes: Counter[tuple[int, int]]) -> str:
    by_area = sorted(sizes, key=lambda size: size[0] * size[1])
    if len(by_area) < 2:
        return "".join(f"All are {width} x {height}." for width, height in by_area)
    formatted = ("{} x {}".format(*size) for size in (by_area[0], by_area[-1], sizes.most_common(1)[0][0]))
    return "{:,} sizes, from {} to {}; the most common is {}.".format(len(sizes), *formatted)
