"""Checkpoints of a sweep's partial results, from which an interrupted sweep resumes."""

import hashlib
import json
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from dalideg.base.files import encode_npz, read_arrays, write_atomically


class Scores(NamedTuple):
    """The scores of a group of images, for each model and step."""

    ids: np.ndarray  # excludes bad files
    totals: np.ndarray  # (models, steps, metrics), summed over the images
    per_image: np.ndarray  # (models, steps, images): the main metric
    details: np.ndarray  # (models, steps, details, images): scorer-specific values
    records: Mapping[str, np.ndarray] = {}  # scorer-specific tables with any number of rows per image

    @classmethod
    def concatenate(cls, parts: Sequence["Scores"]) -> "Scores":
        ids, totals, per_image, details, records = zip(*parts, strict=True)
        return cls(
            np.concatenate(ids),
            np.sum(totals, axis=0),
            np.concatenate(per_image, axis=2),
            np.concatenate(details, axis=3),
            {name: np.concatenate([tables[name] for tables in records]) for name in records[0]},
        )


_ARRAY_NAMES = ("ids", "totals", "per_image", "details")


@dataclass
class PartialResults:
    directory: Path | None = None
    completed_count: int = 0  # samples scored at every step
    parts: list[Scores] = field(default_factory=list)
    bad_files: dict[str, str] = field(default_factory=dict)

    @classmethod
    def from_directory(cls, directory: Path, resume_key: Any) -> "PartialResults":
        """Load the checkpoints for `resume_key`. Each key has a separate subdirectory of `directory`."""
        digest = hashlib.sha256(json.dumps([resume_key, _ARRAY_NAMES], sort_keys=True).encode()).hexdigest()[
            :12
        ]
        partial = cls(directory / f"unfinished-sweep-{digest}")
        for path in sorted(directory.glob(f"unfinished-sweep-{digest}/[0-9]*.npz")):
            arrays = read_arrays(path, *_ARRAY_NAMES, "bad_files")
            partial.completed_count = int(path.stem)
            records = {name: arrays[name] for name in arrays.keys() - {*_ARRAY_NAMES, "bad_files"}}
            partial.parts.append(Scores._make([*(arrays[name] for name in _ARRAY_NAMES), records]))
            partial.bad_files |= dict(arrays["bad_files"].tolist())
        return partial

    def add(self, completed_count: int, part: Scores, bad_files: dict[str, str]) -> None:
        """Append `part`, and write it as a checkpoint if `self.directory` is set."""
        new_bad_files = [entry for entry in bad_files.items() if entry[0] not in self.bad_files]
        self.completed_count = completed_count
        self.parts.append(part)
        self.bad_files |= bad_files
        if self.directory:
            arrays = {name: getattr(part, name) for name in _ARRAY_NAMES} | dict(part.records)
            write_atomically(
                self.directory / f"{completed_count:012}.npz",
                encode_npz(bad_files=np.array(new_bad_files, str), **arrays),
            )

    def discard(self) -> None:
        """Delete the checkpoints."""
        if self.directory and self.directory.exists():
            shutil.rmtree(self.directory)
