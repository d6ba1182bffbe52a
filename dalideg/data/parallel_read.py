"""Read many files in parallel, without holding the GIL."""

import os

import numpy as np
from numba import types

from dalideg.base.threads import get_thread_count, parallel_for
from dalideg.kernels.gather import ByteBatch
from dalideg.kernels.native import get_pointer, kernel

_BYTES = types.CPointer(types.uint8)
_open = types.ExternalFunction("open", types.int32(_BYTES, types.int32))
_pread = types.ExternalFunction("pread", types.intp(types.int32, _BYTES, types.intp, types.int64))
_close = types.ExternalFunction("close", types.int32(types.int32))
_FLAGS = os.O_RDONLY | os.O_CLOEXEC | os.O_NONBLOCK
_PATH, _OFFSET, _TARGET, _LENGTH, _BYTES_READ = range(5)


@kernel
def _read_spans_kernel(paths: np.ndarray, spans: np.ndarray, out: np.ndarray) -> None:
    for span in spans:
        descriptor = _open(get_pointer(paths, span[_PATH]), _FLAGS)
        if descriptor >= 0:
            span[_BYTES_READ] = _pread(
                descriptor, get_pointer(out, span[_TARGET]), span[_LENGTH], span[_OFFSET]
            )
            _close(descriptor)


def read_spans(paths: list[str], offsets: np.ndarray | None, out: ByteBatch) -> np.ndarray:
    """Fill `out` with the bytes at `offsets` of `paths`, or with whole files if `offsets` is None.

    Returns:
        A mask that is False for each unreadable or resized file.
    """
    names = np.frombuffer(os.fsencode("\0".join(["", *paths, ""])), np.uint8)
    spans = np.full((len(paths), 5), -1)
    spans[:, _PATH] = np.flatnonzero(names == 0)[:-1] + 1
    spans[:, _OFFSET] = 0 if offsets is None else offsets
    spans[:, _LENGTH] = out.lengths + (offsets is None)  # the spare byte detects a longer file
    spans[:, _TARGET] = out.starts
    parallel_for(
        lambda part: _read_spans_kernel(names, spans[part], out.flat), len(spans), get_thread_count()
    )
    return spans[:, _BYTES_READ] == out.lengths
