"""Random Label Smoothing (Santos and Papa 2024), for class labels and for image targets."""

import secrets
from typing import Any

import numpy as np
import torch

from dalideg.base.errors import InputError, check_integer, check_name
from dalideg.base.transfer import upload
from dalideg.kernels import rng
from dalideg.loading.augment import check_ids

SMOOTHING_RANGE = (0.05, 0.49)


def random_label_smoothing(
    labels: Any,
    num_classes: int,
    *,
    split: str = "random",
    seed: int | None = None,
    ids: Any = None,
    epoch: int = 0,
) -> Any:
    """Smooth labels by moving a uniform random 0.05 to 0.49 of the probability to other classes.

    Args:
        labels: One class index per sample.
        num_classes: The number of classes.
        split: "random" or "even": how the moved probability is distributed.
        seed: The random seed. Without `seed` and `ids`, every call draws new values.
        ids: One integer per sample. A row depends only on (seed, epoch, id). Default: its index.
        epoch: The epoch number.

    Returns:
        Float32 rows that sum to 1: a tensor on the device of `labels` if that is a tensor, else an array.
    """
    check_integer("num_classes", num_classes)
    check_name("split", split, ("random", "even"))
    label_array = np.asarray(labels.cpu() if isinstance(labels, torch.Tensor) else labels)
    if label_array.ndim != 1 or (label_array.size and label_array.dtype.kind not in "iu"):
        raise InputError(f"labels must be a list of integers, not {label_array.dtype} {label_array.shape}")
    if label_array.size and not 0 <= label_array.min() <= label_array.max() < num_classes:
        raise InputError(
            f"labels must be from 0 to {num_classes - 1}; got {label_array.min()} to {label_array.max()}"
        )
    if seed is None:
        seed = secrets.randbits(63) if ids is None else 0
    rng.check_seed("seed", seed)
    rng.check_seed("epoch", epoch)
    rows = sample_smoothed_labels(
        label_array.astype(int),
        int(num_classes),
        split == "even",
        check_ids(ids, len(label_array)),
        int(seed),
        int(epoch),
    )
    return upload(rows, labels.device) if isinstance(labels, torch.Tensor) else rows


def sample_smoothed_labels(
    labels: np.ndarray, class_count: int, is_even: bool, ids: np.ndarray, seed: int, epoch: int
) -> np.ndarray:
    if class_count == 1:
        return np.ones((len(labels), 1), np.float32)
    draws = rng.sample_uniform(ids, 1 + class_count, seed, rng.TARGET, epoch)
    true_class = (np.arange(len(labels)), labels)
    smoothing = SMOOTHING_RANGE[0] + draws[:, 0] * (SMOOTHING_RANGE[1] - SMOOTHING_RANGE[0])
    rows = np.ones((len(labels), class_count)) if is_even else 1 - draws[:, 1:]
    rows[true_class] = 0
    rows *= (smoothing / rows.sum(axis=1))[:, None]
    rows[true_class] = 1 - smoothing
    return rows.astype(np.float32)


def sample_target_offsets(radius: float, ids: np.ndarray, seed: int, epoch: int) -> np.ndarray:
    """Return one uniform offset per image, within `radius` gray levels, scaled to [0, 1] pixels."""
    draws = rng.sample_uniform(ids, 1, seed, rng.TARGET, epoch)
    return ((2 * draws - 1) * radius / 255).astype(np.float32)[:, :, None, None]
