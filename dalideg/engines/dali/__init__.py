"""DALI graphs. Importing this package imports DALI, so other modules import it lazily."""

import importlib.util

from dalideg.base.errors import InputError

if importlib.util.find_spec("nvidia") is None or importlib.util.find_spec("nvidia.dali") is None:
    raise InputError("image files and the dali engine need DALI, on Linux: pip install nvidia-dali-cuda120")
