"""`profile:P`: replay the levels that `dalideg profile` estimated, one row of P/levels.csv per sample."""

import csv
import hashlib
from dataclasses import replace
from functools import lru_cache, partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from dalideg.base.errors import InputError
from dalideg.degradations.camera import resize_like_pillow
from dalideg.degradations.level_range import LevelRange
from dalideg.degradations.registry import DEGRADATIONS, Degradation, define_unfused
from dalideg.degradations.syntax import REPLAY_PREFIX, REPLAY_UNIT
from dalideg.kernels.dispatch import apply_level
from dalideg.kernels.ragged import RaggedBatch
from dalideg.kernels.resize import tables

if TYPE_CHECKING:
    import pandas as pd

LEVELS_FILE = "levels.csv"
STEP_NAMES = ("blur", "noise", "jpeg")  # in the order of application
SIZE_COLUMNS = ("height", "width")
MAX_REPLAY_SIDE = 1024  # larger files are replayed at this shorter side, with blur and noise scaled to match
MAX_REPLAY_PIXELS = 1 << 24


def read_levels(path: Path) -> "pd.DataFrame":
    """Return the validated level and size columns of the table at `path`. An empty cell is NaN."""
    import pandas as pd  # slow to import, and no other degradation needs it

    try:
        cells = pd.read_csv(path, sep=None, engine="python", encoding="utf-8-sig", dtype=str)
        cells = cells.rename(columns=lambda name: name.strip().lower()).dropna(how="all")
        if cells.empty or not set(STEP_NAMES) <= set(cells):
            raise ValueError(f"it needs the columns {', '.join(STEP_NAMES)}, and at least one row")
        table = cells.reindex(columns=[*STEP_NAMES, *SIZE_COLUMNS]).astype(float)
        for name in STEP_NAMES:
            DEGRADATIONS[name].validate_levels(table[name].dropna().to_numpy())
        if (table[list(SIZE_COLUMNS)] < 1).any(axis=None):
            raise ValueError("height and width must be at least 1")
    except (ValueError, csv.Error) as error:
        raise InputError(f"cannot replay {path}: {error}") from error
    return table


def _replay_row(image: RaggedBatch, row: np.ndarray, key: np.ndarray) -> RaggedBatch:
    """Resize one image to the shorter side in `row`, and apply the row's blur, noise and JPEG."""
    *levels, short_side = row.tolist()
    size = image.sizes[0]
    scale = 1
    if not np.isnan(short_side):
        scale = min(min(short_side, MAX_REPLAY_SIDE) / size.min(), (MAX_REPLAY_PIXELS / size.prod()) ** 0.5)
        levels[:2] = (level * scale * size.min() / short_side for level in levels[:2])
    if scale != 1 or not np.nansum(levels):  # the result must not share the input's memory
        sizes = np.maximum(np.rint(image.sizes * scale), 1).astype(np.int64)
        image = resize_like_pillow(image, sizes, tables.BICUBIC)
    for name, level in zip(STEP_NAMES, levels, strict=True):
        if level > 0:
            image = apply_level(image, DEGRADATIONS[name].encode(np.array([level])), key)
    return image


def _replay_rows(rows: np.ndarray, images: RaggedBatch, _: np.ndarray, keys: np.ndarray) -> RaggedBatch:
    """Apply the row that each image's random key selects."""
    return RaggedBatch.from_images(
        [
            _replay_row(RaggedBatch.from_images(image[None]), rows[int(key[0]) % len(rows)], key)[0]
            for image, key in zip(images, keys[:, None], strict=True)
        ]
    )


def define_replay(name: str, table: "pd.DataFrame") -> Degradation:
    """Return the degradation `name`, which replays `table`. Its only level is 1."""
    rows = np.column_stack([table[list(STEP_NAMES)], table[list(SIZE_COLUMNS)].min(axis=1)])
    # The common name is the random stream, so tables of one length select the same row for a sample.
    step = define_unfused(
        LevelRange("profile", REPLAY_UNIT, (1, 1), (1,), 1),
        batch_function=partial(_replay_rows, rows),
        changes_size=True,
    )
    return replace(step, name=name, digest=hashlib.sha256(np.nan_to_num(rows).tobytes()).hexdigest()[:16])


def load_replay(name: str) -> Degradation:
    """Return the degradation `name`, which is `profile:` and a directory that `dalideg profile` wrote."""
    path = Path(name.removeprefix(REPLAY_PREFIX)).expanduser().absolute() / LEVELS_FILE
    if name == REPLAY_PREFIX or not path.is_file():
        raise InputError(f"{name} needs {path}; create it with dalideg profile --out DIRECTORY")
    status = path.stat()
    return _load_cached_replay(name, path, (status.st_mtime_ns, status.st_size))


@lru_cache(maxsize=16)
def _load_cached_replay(name: str, path: Path, _file_version: tuple[int, int]) -> Degradation:
    return define_replay(name, read_levels(path))
