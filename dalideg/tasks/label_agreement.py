"""Detect a model that locates the annotated items, but numbers their classes differently from the data."""

from collections import Counter, defaultdict
from collections.abc import Iterable

import numpy as np

from dalideg.base.errors import InputError

MIN_LOCATED_IOU = 0.5
_MIN_EARLY_ITEM_COUNT = 50  # to stop a sweep that is in progress
_MIN_FINAL_ITEM_COUNT = 5
_MAX_ITEM_COUNT = 1000
_MIN_AGREEMENT = 0.25  # the mean over classes, so that one frequent class does not decide


class LabelAgreement:
    """Counts the predicted labels of the located items, for classes that are matched by number."""

    def __init__(self) -> None:
        self._samples: set[int] = set()
        self._predicted_counts: dict[tuple[str, int], Counter[int]] = defaultdict(Counter)
        self._item_count = 0

    def needs_sample(self, sample: int) -> bool:
        return self._item_count < _MAX_ITEM_COUNT and sample not in self._samples

    def add_items(self, sample: int, items: Iterable[tuple[str, int, int]]) -> None:
        """Count the (class name, expected label, predicted label) of each located item of a clean image."""
        self._samples.add(sample)
        for name, expected_label, predicted_label in items:
            self._predicted_counts[name, expected_label][predicted_label] += 1
            self._item_count += 1
        self.check_labels(_MIN_EARLY_ITEM_COUNT)

    def check_labels(self, min_item_count: int = _MIN_FINAL_ITEM_COUNT) -> None:
        """Raise InputError if at least `min_item_count` items are located, and most classes disagree."""
        if self._item_count < min_item_count:
            return
        counts = self._predicted_counts
        agreement = np.mean([labels[key[1]] / labels.total() for key, labels in counts.items()])
        if agreement < _MIN_AGREEMENT:
            name, expected_label = key = max(
                counts, key=lambda key: counts[key].total() - counts[key][key[1]]
            )
            raise InputError(
                f"the model's labels are not the data's class numbers: where the data has {name!r}, the "
                f"model predicts {counts[key].most_common(1)[0][0]}, not {expected_label}; set a class_map, "
                "or for boxes with class names, name the model's labels with --classes"
            )
