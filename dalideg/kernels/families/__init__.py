"""Kernel families. Each is a package of four modules, with an entry in `FAMILIES`.

- tables: converts levels to the rows of a level table
- arithmetic: the formulas, which both devices compile
- cpu: defines `get_scratch_size` and `degrade_rows`
- gpu: defines `get_scratch_size`, `compute_pixel`, and `run_first_pass` if it uses scratch
"""

from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from types import ModuleType

import numpy as np

from dalideg.kernels import layout
from dalideg.kernels.families.filter.tables import get_filter_radii


@dataclass(frozen=True)
class Family:
    package: str
    get_radii: Callable[[np.ndarray], np.ndarray] | None = None  # level table rows to filter radii in pixels

    @property
    def cpu(self) -> ModuleType:
        return import_module(f"{self.package}.cpu")

    @property
    def gpu(self) -> ModuleType:
        return import_module(f"{self.package}.gpu")


FAMILIES = {
    layout.JPEG: Family(f"{__name__}.jpeg"),
    layout.FILTER: Family(f"{__name__}.filter", get_filter_radii),
    layout.GAUSSIAN: Family(f"{__name__}.noise"),
    layout.IMPULSE: Family(f"{__name__}.noise"),
}


def find_family(code: int) -> Family:
    if code not in FAMILIES:
        raise LookupError(f"no kernel family has the code {code}")
    return FAMILIES[code]
