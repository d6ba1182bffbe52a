"""Reuse of large host buffers. The operating system zeroes new pages, which is slow."""

import math
import weakref
from collections import deque

import numpy as np

MIN_POOLED_BYTES = 1 << 19  # malloc reuses smaller blocks itself


class BufferPool:
    """An allocator that reuses a buffer once no array refers to it."""

    def __init__(self) -> None:
        self._free: deque[np.ndarray] = deque(maxlen=2)

    def allocate(self, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        """Return an uninitialized array, whose buffer returns to the pool when it is garbage-collected."""
        size = math.prod(shape) * dtype.itemsize
        if size < MIN_POOLED_BYTES:
            return np.empty(shape, dtype)
        try:
            buffer = self._free.pop()
        except IndexError:
            buffer = None
        if buffer is None or not size <= len(buffer) <= 2 * size:
            buffer = np.empty(size, np.uint8)
        # Every view of an array that wraps a memoryview keeps that array alive.
        array = np.frombuffer(buffer.data, np.uint8, size)
        weakref.finalize(array, _release_buffer, weakref.ref(self), buffer)
        return array.view(dtype).reshape(shape)


def _release_buffer(pool_reference: weakref.ref[BufferPool], buffer: np.ndarray) -> None:
    if (pool := pool_reference()) is not None:
        pool._free.append(buffer)
