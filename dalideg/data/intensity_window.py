"""`--intensity_window`: map a range of 16-bit or float gray values to 8 bits."""

import io
from dataclasses import replace

import numpy as np

from dalideg.base.errors import InputError
from dalideg.data.dataset import Dataset
from dalideg.data.encoded_image import convert_to_rgb, open_image
from dalideg.data.source import Source


def parse_intensity_window(text: str) -> tuple[float, float]:
    try:
        low, high = map(float, text.strip("[]() ").split(","))
    except ValueError:
        low = high = np.nan
    if not -np.inf < low < high < np.inf:
        raise InputError(f"intensity_window must be LOW,HIGH with LOW below HIGH, not {text!r}")
    return low, high


class WindowedSource(Source):
    """A source that applies an intensity window to 16-bit and float gray images only."""

    def __init__(self, source: Source, window: tuple[float, float]) -> None:
        self._source = source
        self._window = window
        self.is_thread_safe = source.is_thread_safe
        self.notes = {**source.notes, "intensity_window": list(window)}

    def __len__(self) -> int:
        return len(self._source)

    def key(self, index: int) -> str:
        return self._source.key(index)

    def location(self, index: int) -> str:
        return self._source.location(index)

    def prefetch(self, indices: np.ndarray) -> None:
        self._source.prefetch(indices)

    def byte_count(self, index: int) -> int:
        return self._source.byte_count(index)

    def stamp(self, index: int) -> object:
        stamp = self._source.stamp(index)
        return stamp and (stamp, self._window)

    def read(self, index: int) -> bytes | np.ndarray:
        content = self._source.read(index)
        if not isinstance(content, bytes):
            return content
        image = open_image(io.BytesIO(content))
        return convert_to_rgb(image, True, self._window) if image.mode.startswith(("I", "F")) else content


def apply_intensity_window(dataset: Dataset, text: str) -> Dataset:
    window = parse_intensity_window(text)
    if any(split.pixels is not None for split in dataset.splits.values()):
        raise InputError(f"intensity_window is for image files, and {dataset.name} holds 8-bit pixels")
    splits = {
        name: replace(split, source=WindowedSource(split.source, window))
        for name, split in dataset.splits.items()
    }
    return replace(dataset, splits=splits)
