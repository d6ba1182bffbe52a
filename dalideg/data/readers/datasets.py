"""Read map-style torch and Hugging Face datasets."""

import os
import random
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from numbers import Real
from typing import Any

import numpy as np
import torch
from PIL import Image

from dalideg.base.errors import InputError
from dalideg.base.progress import iterate_with_progress
from dalideg.data.dataset import MAX_CLASS_INDEX, Dataset
from dalideg.data.encoded_image import convert_to_rgb
from dalideg.data.labels import Records, index_records
from dalideg.data.readers.columns import read_split_column, select_column
from dalideg.data.source import FileSource, Source
from dalideg.data.split_names import normalize_split_name
from dalideg.engines.pixels import to_rgb_array

DATASET_NAME = "the dataset"
_IMAGE_KEYS = ("image", "img", "jpg", "png")
_NOT_SCALAR = object()  # placeholder for a target such as a mask, which is too large to keep
_PROBE_COUNT = 16  # items that are read twice, to detect random transforms


class ItemSource(Source):
    """A map-style dataset. An item is an image, (image, target), or a dict with an image key."""

    def __init__(self, items: Any, image_key: str | None = None) -> None:
        self._items = items
        self._image_key = image_key

    def __len__(self) -> int:
        return len(self._items)

    def key(self, index: int) -> str:
        return f"item {index}"

    def split_item(self, index: int) -> tuple[Any, Any]:
        try:
            item = self._items[index]
        except Exception as error:
            raise OSError(f"{type(error).__name__}: {error}") from error
        if isinstance(item, tuple | list):
            self.has_several_targets |= len(item) > 2
            return item[0], item[1] if len(item) == 2 else tuple(item[1:]) or None
        if not isinstance(item, Mapping):
            return item, None
        key = self._image_key or next((key for key in _IMAGE_KEYS if key in item), None)
        if key is None:
            raise InputError(
                f"an item that is a dict needs the key image; this has {', '.join(map(str, item))}"
            )
        rest = {name: value for name, value in item.items() if name != key}
        label = select_column(DATASET_NAME, "label_column", list(rest), None, {})
        return item[key], rest[label] if label and _get_label(rest[label]) is not None else rest or None

    def read(self, index: int) -> bytes | np.ndarray:
        return _get_image_content(self.split_item(index)[0])

    def target(self, index: int) -> Any:
        return self.split_item(index)[1]


def _get_image_content(image: Any) -> bytes | np.ndarray:
    if isinstance(image, Mapping):  # as Hugging Face stores one
        return _get_image_content(image.get("bytes") or image.get("path"))
    if isinstance(image, str | os.PathLike):
        return FileSource("", [os.fspath(image)]).read(0)
    if image is None:
        raise OSError("it has no image")
    if isinstance(image, bytes | bytearray):
        return bytes(image)
    return convert_to_rgb(image) if isinstance(image, Image.Image) else to_rgb_array(image)


def _get_label(target: Any) -> int | str | None:
    if _is_scalar_array(target):
        target = target.item()
    is_class_index = (
        isinstance(target, int) and not isinstance(target, bool) and -1 <= target <= MAX_CLASS_INDEX
    )
    return target if is_class_index or isinstance(target, str) else None


def _interpret_targets(source: Source, targets: list[Any]) -> list[Any]:
    """Return each target's class, or all None if they are not classes. Mark those that `Loader` must keep."""
    labels = list(map(_get_label, targets))
    source.has_custom_targets = any(
        target is not None and label in (None, -1) for target, label in zip(targets, labels, strict=True)
    )
    if all(target is None or label is not None for target, label in zip(targets, labels, strict=True)):
        return labels
    numbers = [target.item() if _is_scalar_array(target) else target for target in targets]
    are_classes = all(
        isinstance(value, int | float) and 0 <= value <= MAX_CLASS_INDEX and value % 1 == 0
        for value in numbers
    )
    return numbers if are_classes else [None] * len(targets)


def _is_scalar_array(value: Any) -> bool:
    return isinstance(value, torch.Tensor | np.ndarray | np.generic) and tuple(value.shape) in ((), (1,))


def _get_class_names(items: Any) -> list[str] | None:
    """Return a dataset's class names, looking through torch's wrappers."""
    if isinstance(items, torch.utils.data.Subset):
        return _get_class_names(items.dataset)
    if isinstance(items, torch.utils.data.ConcatDataset):
        return _get_shared_names(
            list(map(_get_class_names, items.datasets)), "the parts of the ConcatDataset"
        )
    if getattr(items, "target_transform", None) is not None:  # it may renumber the classes
        return None
    if isinstance(features := getattr(items, "features", None), Mapping):
        return getattr(
            features.get(select_column(DATASET_NAME, "label_column", list(features), None, {})), "names", None
        )
    classes = getattr(items, "wnids", None) or getattr(items, "classes", None)
    if classes is None:
        return None
    return [", ".join(name) if isinstance(name, tuple | list) else str(name) for name in classes]


def _get_shared_names(name_lists: list[list[str] | None], description: str) -> list[str] | None:
    known_lists = [names for names in name_lists if names is not None]
    if any(names != known_lists[0] for names in known_lists):
        raise InputError(f"{description} list different classes; their class names must be equal")
    return known_lists[0] if known_lists else None


def _snapshot_rng_states() -> tuple[Any, ...]:
    """Return the Python, NumPy and torch RNG states, for comparison only."""
    return random.getstate(), str(np.random.get_state()), torch.get_rng_state().numpy().tobytes()


def _index_items(items: Any) -> Records:
    """Read every item's label. Attributes such as `targets` may disagree with `__getitem__`."""
    source = ItemSource(items)
    targets: list[Any] = []
    unreadable = []
    initial_states = _snapshot_rng_states()
    for index in iterate_with_progress(range(len(source)), "Reading labels"):
        try:
            image, target = source.split_item(index)
            is_scalar = target is None or isinstance(target, Real | str) or _is_scalar_array(target)
            targets.append(target if is_scalar else _NOT_SCALAR)
            if index < _PROBE_COUNT:
                with suppress(OSError):
                    source.is_repeatable &= bytes(_get_image_content(image)) == bytes(source.read(index))
        except OSError:  # the decoder reports it
            targets.append(None)
            unreadable.append(index)
        if (
            index == _PROBE_COUNT
            and all(target is None or target is _NOT_SCALAR for target in targets)
            and not unreadable
        ):
            targets += [None] * (len(source) - len(targets))
            break
    source.is_repeatable &= initial_states == _snapshot_rng_states()
    for index in unreadable:
        targets[index] = next((target for target in targets if target is not None), None)
    return Records(source, _interpret_targets(source, targets))


def _index_table(table: Any) -> Records:
    """Index a Hugging Face dataset from its label column, without decoding images."""
    features = table.features
    images = [name for name, feature in features.items() if type(feature).__name__ == "Image"]
    images = [name for name in images if name in _IMAGE_KEYS] or images
    if len(images) != 1 or table.format["type"] == "custom":
        return _index_items(table)
    undecoded = table.with_format(None).cast_column(images[0], type(features[images[0]])(decode=False))
    label = select_column(DATASET_NAME, "label_column", list(features), None, {})
    source = ItemSource(undecoded, images[0])
    source.is_thread_safe = True
    targets = list(undecoded[label]) if label and label != images[0] else [None] * len(undecoded)
    split_values = read_split_column(list(features), lambda name: list(undecoded[name]))
    is_divided = len(set(split_values or ())) > 1
    labels = _interpret_targets(source, targets)
    source.has_custom_targets |= label is None and len(features) > 1  # the other columns are the target
    return Records(source, labels, split_values if is_divided else None)


def _index_dataset(items: Any) -> Records:
    dataset_type = type(items)
    if dataset_type.__module__.startswith("datasets.") and hasattr(items, "features"):
        return _index_table(items)
    is_image_folder = (dataset_type.__module__, dataset_type.__name__) == (
        "torchvision.datasets.folder",
        "ImageFolder",
    )
    if (
        is_image_folder
        and not (items.transform or items.target_transform)
        and items.loader.__name__ == "default_loader"
    ):
        paths, labels = zip(*items.samples, strict=True)
        return Records(FileSource("", list(map(str, paths))), labels)
    return _index_items(items)


def is_map_style(data: Any) -> bool:
    is_indexed = hasattr(data, "__getitem__") and hasattr(data, "__len__")
    return is_indexed and not isinstance(data, str | bytes | torch.utils.data.IterableDataset)


def read_dataset_objects(data: Any) -> Dataset:
    """Index one dataset, which serves as any split, or a dict of datasets by split name."""
    items_by_split = (
        {normalize_split_name(str(key)): items for key, items in data.items()}
        if isinstance(data, Mapping)
        else {"all": data}
    )
    if isinstance(data, Mapping) and len(items_by_split) < len(data):
        raise InputError(
            f"two of the dataset's split names are aliases of one split: {', '.join(map(str, data))}"
        )
    class_names = _get_shared_names(
        list(map(_get_class_names, items_by_split.values())), "the splits of the dataset"
    )
    dataset = index_records(
        DATASET_NAME, {split: _index_dataset(items) for split, items in items_by_split.items()}, class_names
    )
    return replace(dataset, holds_out="all" not in dataset.splits or isinstance(data, Mapping))
