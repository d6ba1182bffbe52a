"""Collate a Dataset's targets that are not class indices, so that `Loader` passes them through."""

from typing import Any

import numpy as np
import torch
from torch.utils import _pytree as pytree

from dalideg.base.errors import InputError
from dalideg.base.progress import iterate_with_progress
from dalideg.base.transfer import upload_indices
from dalideg.data.split import Split
from dalideg.loading.annotations import is_numeric_sequence, is_spatial


def _is_leaf(value: Any) -> bool:
    return isinstance(value, list) and is_numeric_sequence(value)


class TargetTable:
    """Every target of a split, with one tensor or list of strings for each leaf of their structure."""

    def __init__(self, split: Split, device: torch.device) -> None:
        rows = []
        for sample, row in enumerate(iterate_with_progress(split.rows.tolist(), "Reading targets")):
            items, structure = pytree.tree_flatten_with_path(split.source.target(row), is_leaf=_is_leaf)
            if sample == 0:
                self._structure = structure
                names = [f"target{pytree.keystr(path)}" for path, _ in items]
            if structure != self._structure:
                raise InputError(
                    f"the targets of {split.location(0)} and {split.location(sample)} differ in structure"
                )
            for name, (path, leaf) in zip(names, items, strict=True):
                if is_spatial(path, leaf):
                    raise InputError(
                        f"the {name} of {split.location(sample)} may be boxes or a mask, which would not "
                        "follow Loader's crop and flip; use dalideg.Augment as the Dataset's transform"
                    )
            rows.append([leaf for _, leaf in items])
        self._columns = [
            _collate_column(name, column, device)
            for name, column in zip(names, zip(*rows, strict=True), strict=True)
        ]

    def select(self, ids: np.ndarray) -> Any:
        """Return the targets of the samples `ids`, as one batch."""
        leaves = [
            [column[sample] for sample in ids]
            if isinstance(column, tuple)
            else column[upload_indices(column, ids)]
            for column in self._columns
        ]
        return pytree.tree_unflatten(leaves, self._structure)


def _collate_column(name: str, values: tuple[Any, ...], device: torch.device) -> Any:
    if all(isinstance(value, str | None) for value in values):
        return values
    try:
        return torch.stack([torch.as_tensor(value) for value in values]).to(device)
    except (RuntimeError, TypeError, ValueError) as error:
        raise InputError(f"the items' {name} must be text, or numbers of one shape: {error}") from error
