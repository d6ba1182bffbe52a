"""Per-image metrics, and dataset metrics: calibration error, AUC and the Wilson interval."""

import numpy as np
import scipy  # it imports scipy.stats on first use, which training never needs
import torch

METRICS = ("top1", "top3", "top5", "loss")
PREDICTION, CONFIDENCE, TRUE_PROBABILITY, MARGIN = range(4)  # rows of the prediction details
CALIBRATION_BIN_COUNT = 15


def compute_image_metrics(
    logits: torch.Tensor, labels: torch.Tensor, is_multi_label: bool = False
) -> torch.Tensor:
    """Return a (len(METRICS), images) tensor. The loss is NaN if any logit is not finite."""
    logits = logits.float()
    labels = labels[:, None]
    true_logits = logits.gather(1, labels)
    # A tie goes to the lower class, as in argmax. Otherwise equal logits would all count as correct.
    is_lower_class = torch.arange(logits.shape[1], device=logits.device) < labels
    rank = torch.where(is_lower_class, logits >= true_logits, logits > true_logits).sum(1)
    # For independent classes, this is the binary cross-entropy summed over them.
    normalizer = torch.nn.functional.softplus(logits).sum(1) if is_multi_label else logits.logsumexp(1)
    loss = normalizer - true_logits[:, 0] + (logits * 0).sum(1)
    return torch.stack([rank < 1, rank < 3, rank < 5, loss])


def compute_prediction_details(
    logits: torch.Tensor, labels: torch.Tensor, is_multi_label: bool = False
) -> torch.Tensor:
    """Return each image's prediction, confidence, true-class probability and margin, as (4, images).

    The margin is logit 1 minus logit 0. It ranks images even where probabilities round to 1.
    """
    logits = logits.float()
    probabilities = logits.sigmoid() if is_multi_label else logits.softmax(1)
    true_probabilities = probabilities.gather(1, labels[:, None])[:, 0]
    return torch.stack(
        [logits.argmax(1).float(), probabilities.amax(1), true_probabilities, logits[:, 1] - logits[:, 0]]
    )


def compute_calibration_error(is_correct: np.ndarray, confidences: np.ndarray) -> float:
    """Return the expected calibration error (Guo et al. 2017), with bins of equal width."""
    bins = np.clip(np.ceil(confidences * CALIBRATION_BIN_COUNT) - 1, 0, CALIBRATION_BIN_COUNT - 1).astype(int)
    return float(np.abs(np.bincount(bins, is_correct - confidences.astype(float))).sum() / len(is_correct))


def compute_roc_auc(margins: np.ndarray, is_positive: np.ndarray) -> float:
    """Return the probability that a positive ranks above a negative. A tie counts as one half."""
    positive_count = int(is_positive.sum())
    u_statistic = (
        scipy.stats.rankdata(margins.astype(float))[is_positive].sum()
        - positive_count * (positive_count + 1) / 2
    )
    return float(u_statistic / (positive_count * (len(margins) - positive_count)))


def compute_balanced_accuracy(is_correct: np.ndarray, labels: np.ndarray) -> float:
    """Return the mean recall over the classes that have images."""
    class_counts = np.bincount(labels)
    return float(np.mean(np.bincount(labels, is_correct)[class_counts > 0] / class_counts[class_counts > 0]))


def compute_wilson_interval(proportions: np.ndarray, sample_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the lower and upper ends of each proportion's 95% interval (Wilson 1927)."""
    intervals = [
        scipy.stats.binomtest(round(value * sample_count), int(sample_count)).proportion_ci(method="wilson")
        for value in proportions
    ]
    return np.array([low for low, _ in intervals]), np.array([high for _, high in intervals])
