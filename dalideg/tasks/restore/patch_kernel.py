"""The CPU kernel that copies a flipped or transposed patch out of an image."""

import numpy as np

from dalideg.kernels.arithmetic import Memory
from dalideg.kernels.native import copy_bytes, get_pointer, inline, kernel


@inline
def _reflect_index(index: int, side: int, repeats_edge: bool) -> int:
    period = 2 * side if repeats_edge else max(2 * side - 2, 1)
    index %= period
    return index if index < side else period - index - repeats_edge


@kernel
def copy_patch(image: Memory, top: int, left: int, orientation: int, repeats_edge: bool, out: Memory) -> None:
    """Copy a square patch into `out`. Bits 0 to 2 of `orientation` flip rows, flip columns and transpose.

    Pixels outside `image` are reflected. `image` and `out` are (H, W, bytes per pixel).
    """
    (height, width, size) = image.shape
    side = len(out)
    rows = np.empty(side, np.int64)
    columns = np.empty(side, np.int64)
    for index in range(side):
        rows[side - 1 - index if orientation & 1 else index] = (
            _reflect_index(top + index, height, repeats_edge) * width * size
        )
        columns[side - 1 - index if orientation & 2 else index] = (
            _reflect_index(left + index, width, repeats_edge) * size
        )
    if orientation & 4:
        rows, columns = columns, rows
    is_contiguous = (np.diff(columns) == size).all()
    # A 4-byte copy is faster, and the next pixel overwrites its extra byte. The last pixel cannot use it.
    can_copy_words = size == 3 and rows.max() + columns.max() + 4 <= image.size
    for y in range(side):
        source = get_pointer(image, rows[y])
        target = get_pointer(out, y * side * size)
        if is_contiguous:
            copy_bytes(target, get_pointer(source, columns[0]), side * size)
            continue
        if can_copy_words and y < side - 1:
            for x in range(side):
                copy_bytes(get_pointer(target, 3 * x), get_pointer(source, columns[x]), 4)
            continue
        for x in range(side):
            if size == 3:
                copy_bytes(get_pointer(target, 3 * x), get_pointer(source, columns[x]), 3)
            else:
                copy_bytes(get_pointer(target, 2 * x), get_pointer(source, columns[x]), 2)
