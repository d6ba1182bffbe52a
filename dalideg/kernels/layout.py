"""Column indices and codes of plans and level tables. Both are int32 matrices."""

import numpy as np

# A plan has one row per output image.
SOURCE = 0  # index of the input image
FLIP = 1  # 1 flips the image horizontally, before any other operation
OUTSIDE = 2  # the fill around the box
INSIDE = 3  # the fill within the box
TOP = 4
LEFT = 5
BOTTOM = 6  # exclusive
RIGHT = 7  # exclusive
SHIFT_Y = 8  # output pixel (y, x) is pixel (y + SHIFT_Y, x + SHIFT_X), or black beyond the edge
SHIFT_X = 9
KEY_LOW = 10  # the noise key
KEY_HIGH = 11
COLOR = 12  # packed RGB color of an erased box, with red in the lowest byte
LEVEL = 13  # row of the level table. A chain has one more column for each later step.
PLAN_COLUMNS = 14

# Fill modes
CLEAN = 0
DEGRADED = 1
ERASED = 2

# A level table has one row for each level: its kernel family, then that family's parameters.
FAMILY = 0
AMOUNT = 1  # JPEG quality, horizontal tap count, sigma * 256, or salt probability * 65536
ZERO_BORDER = MONO = 2  # 1 if a filter pads with zeros, or if all channels share one noise value
VERTICAL_TAPS = STREAM = 3  # vertical tap count, or the random stream of a noise step
# JPEG: 64 steps, and the 64 reciprocals and 64 shifts that divide by them, for luma and then chroma.
# Filter: interleaved horizontal and vertical taps, from the center outward.
VALUES = 4
JPEG_TABLE_SIZE = 3 * 64

# Families. Results record a hash of a filter's rows, so these never change.
JPEG = 0
FILTER = 1
GAUSSIAN = 2
IMPULSE = 3
UNFUSED = 4  # not a kernel family: the engine calls a Python function for this step

# Fractional bits of fixed-point values
TAP_BITS = 17
SIGMA_BITS = 8
NORMAL_BITS = 12
DRAW_BITS = 16


def concatenate_tables(tables: list[np.ndarray]) -> np.ndarray:
    """Concatenate the rows of level tables, padding narrower tables with zeros."""
    rows = np.zeros((sum(map(len, tables)), max(table.shape[1] for table in tables)), np.int32)
    start = 0
    for table in tables:
        rows[start : start + len(table), : table.shape[1]] = table
        start += len(table)
    return rows
