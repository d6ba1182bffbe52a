"""The fused CPU kernel: flip, degradation, box, crop and normalization, one sample at a time."""

from functools import lru_cache

import numpy as np

from dalideg.kernels import layout, simd
from dalideg.kernels.arithmetic import Memory, float32, get_color_channel, int32
from dalideg.kernels.families import find_family
from dalideg.kernels.layout import DEGRADED, ERASED
from dalideg.kernels.native import (
    call_row_loop,
    cast_pointer,
    compile_row_loop,
    copy_bytes,
    get_pointer,
    inline,
    jit_function,
    kernel,
    round_up,
)
from dalideg.kernels.simd import PIXELS_PER_VECTOR

NO_LOOKUP = np.empty(0, np.uint8)
NO_MEAN_STD = np.empty((0, 0), np.float32)
PADDING_BYTES = (
    192  # bytes that a degradation may read or write past an image, with the last vector of a loop
)


@inline
def get_padded_image_bytes(height: int, width: int) -> int:
    """Return the size of a scratch buffer for one image, including alignment and padding."""
    return round_up(height * width * 3, 64) + PADDING_BYTES


@lru_cache(maxsize=64)
def get_scratch_size(families: frozenset[int], height: int, width: int, level_columns: int) -> int:
    """Return the number of scratch bytes that `render` needs for these families and this image size."""
    family_bytes = max(
        find_family(code).cpu.get_scratch_size(height, width, level_columns) for code in families
    )
    return 5 * get_padded_image_bytes(height, width) + family_bytes


@lru_cache(maxsize=64)
def get_loop_addresses(families: frozenset[int]) -> np.ndarray:
    """Return the address of each family's compiled `degrade_rows`, indexed by family code."""
    loop_addresses = {code: compile_row_loop(find_family(code).cpu.degrade_rows) for code in families}
    addresses = np.zeros(max(families) + 1, np.intp)
    for code, loop in loop_addresses.items():
        addresses[code] = loop.address
    return addresses


@kernel
def render(
    images: Memory,
    plan: Memory,
    levels: Memory,
    loop_addresses: Memory,
    normals: Memory,
    lookup: Memory,
    mean_std: Memory,
    out: Memory,
    scratch: Memory,
) -> None:
    """Apply each row of `plan` to uint8 `images` (N, H, W, 3), writing to `out`. All are contiguous.

    `lookup` holds the bytes of a (3, 256) table that maps each channel's pixel values to 2- or 4-byte
    outputs; if it is empty, the output is uint8. `out` is a byte array, so one compilation serves every
    dtype. For float32 output, `mean_std` holds the mean and then the std of 16 RGB pixels.
    """
    height, width = images.shape[1:3]
    size = height * width * 3
    item_bytes = max(lookup.size // 768, 1)
    capacity = get_padded_image_bytes(height, width)
    for sample in range(len(plan)):
        row = get_pointer(plan, sample * plan.shape[1])
        clean = get_pointer(images, row[layout.SOURCE] * size)
        target = get_pointer(out, sample * size * item_bytes)
        if row[layout.FLIP]:
            flip_horizontal(clean, get_pointer(scratch, 0), height, width)
            clean = get_pointer(scratch, 0)
        elif (row[layout.SOURCE] + 1) * size + PADDING_BYTES > images.size:
            copy_bytes(get_pointer(scratch, 0), clean, size)
            clean = get_pointer(scratch, 0)
        pixels = target if item_bytes == 1 else get_pointer(scratch, 2 * capacity)
        # Bytes that overrun into the next sample are overwritten when that sample is rendered.
        in_place = is_fully_degraded(row) and (
            item_bytes > 1 or (sample + 1) * size + PADDING_BYTES <= out.size
        )
        degraded = pixels if in_place else get_pointer(scratch, capacity)
        top, bottom = get_visible_degraded_rows(row, height)
        source = clean
        front_buffer = get_pointer(scratch, 3 * capacity)
        back_buffer = get_pointer(scratch, 4 * capacity)
        for column in range(layout.LEVEL, plan.shape[1] if top < bottom else 0):
            level = get_pointer(levels, row[column] * levels.shape[1])
            is_last = column == plan.shape[1] - 1
            if is_last or level[layout.AMOUNT]:  # a later step may read any row of an earlier one
                result, first, stop = (degraded, top, bottom) if is_last else (front_buffer, 0, height)
                family_scratch = get_pointer(scratch, 5 * capacity)
                arguments = (
                    source,
                    result,
                    height,
                    width,
                    first,
                    stop,
                    row,
                    level,
                    get_pointer(normals, 0),
                    family_scratch,
                )
                call_row_loop(loop_addresses[level[layout.FAMILY]], arguments)
                source, front_buffer, back_buffer = front_buffer, back_buffer, front_buffer
        if not in_place:
            apply_box_and_shift(clean, degraded, pixels, height, width, row)
        if item_bytes == 2:
            apply_lookup_table(
                pixels, cast_pointer(get_pointer(lookup, 0), np.uint16), cast_pointer(target, np.uint16), size
            )
        elif item_bytes == 4:
            floats = cast_pointer(target, np.float32)
            vectorized_count = size - size % 48
            normalize_float32(pixels, get_pointer(mean_std, 0), floats, vectorized_count)
            apply_lookup_table(
                get_pointer(pixels, vectorized_count),
                cast_pointer(get_pointer(lookup, 0), np.float32),
                get_pointer(floats, vectorized_count),
                size - vectorized_count,
            )


@inline
def is_fully_degraded(row: Memory) -> bool:
    """Return whether the plan row degrades the whole image, without a box or a shift."""
    is_unshifted = row[layout.SHIFT_Y] == 0 and row[layout.SHIFT_X] == 0
    return is_unshifted and row[layout.OUTSIDE] == DEGRADED and row[layout.INSIDE] == DEGRADED


@jit_function
def flip_horizontal(image: Memory, out: Memory, height: int, width: int) -> None:
    for start in range(0, height * width, width):
        if width < PIXELS_PER_VECTOR:
            for x in range(width):
                copy_bytes(
                    get_pointer(out, 3 * (start + x)), get_pointer(image, 3 * (start + width - 1 - x)), 3
                )
            continue
        for step in range(0, width, PIXELS_PER_VECTOR):
            x = min(step, width - PIXELS_PER_VECTOR)
            pixels = simd.load(image, 3 * (start + width - PIXELS_PER_VECTOR - x), 48)
            simd.store(out, 3 * (start + x), simd.reverse_pixels(pixels))


@inline
def get_visible_degraded_rows(row: Memory, height: int) -> tuple[int, int]:
    """Return the (top, bottom) range of the degraded image's rows that are visible in the output."""
    top = max(row[layout.SHIFT_Y], 0)
    bottom = min(height + row[layout.SHIFT_Y], height)
    if row[layout.OUTSIDE] != DEGRADED:
        top = max(top, row[layout.TOP])
        bottom = min(bottom, row[layout.BOTTOM])
    return top, bottom if DEGRADED in (row[layout.OUTSIDE], row[layout.INSIDE]) else top


@jit_function
def apply_box_and_shift(
    clean: Memory, degraded: Memory, out: Memory, height: int, width: int, row: Memory
) -> None:
    """Write the shifted image in one copy, then its box, then the black border that the shift exposes."""
    shift_y = row[layout.SHIFT_Y]
    shift_x = row[layout.SHIFT_X]
    row_bytes = width * 3
    top = max(-shift_y, 0)
    bottom = min(height - shift_y, height)
    left = max(-shift_x, 0)
    right = min(width - shift_x, width)
    if top >= bottom or left >= right:
        fill_range(out, 0, height * row_bytes, ERASED, clean, degraded, 0)
        return
    offset = shift_y * row_bytes + shift_x * 3
    start = top * row_bytes + left * 3
    stop = (bottom - 1) * row_bytes + right * 3
    fill_range(out, 0, start, ERASED, clean, degraded, 0)
    fill_range(out, start, stop, row[layout.OUTSIDE], clean, degraded, offset)
    fill_range(out, stop, height * row_bytes, ERASED, clean, degraded, 0)
    box_left = max(row[layout.LEFT] - shift_x, left) * 3
    box_right = min(row[layout.RIGHT] - shift_x, right) * 3
    for y in range(max(row[layout.TOP] - shift_y, top), min(row[layout.BOTTOM] - shift_y, bottom)):
        row_offset = y * row_bytes
        if row[layout.INSIDE] == ERASED and row[layout.COLOR]:
            for x in range(row_offset + box_left, row_offset + box_right):
                out[x] = get_color_channel(row[layout.COLOR], x % 3)
        else:
            fill_range(
                out,
                row_offset + box_left,
                row_offset + box_right,
                row[layout.INSIDE],
                clean,
                degraded,
                offset,
            )
    if shift_x != 0:
        for y in range(top, bottom - 1):
            fill_range(
                out, y * row_bytes + right * 3, (y + 1) * row_bytes + left * 3, ERASED, clean, degraded, 0
            )


@inline
def fill_range(
    out: Memory, start: int, stop: int, fill: int, clean: Memory, degraded: Memory, offset: int
) -> None:
    """Fill `out[start:stop]` with zeros, or from `clean` or `degraded` at `offset`, according to `fill`."""
    if fill == ERASED:
        for x in range(start, stop):
            out[x] = 0
    elif start < stop:
        source = degraded if fill == DEGRADED else clean
        copy_bytes(get_pointer(out, start), get_pointer(source, start + offset), stop - start)


@jit_function
def apply_lookup_table(pixels: Memory, lookup: Memory, out: Memory, count: int) -> None:
    """Map `count` interleaved RGB values through a (3, 256) table."""
    for x in range(0, count, 3):
        for channel in range(3):
            out[x + channel] = lookup[256 * channel + np.int64(pixels[x + channel])]


@jit_function
def normalize_float32(pixels: Memory, mean_std: Memory, out: Memory, count: int) -> None:
    """Compute (pixel / 255 - mean) / std, bit-identical to `apply_lookup_table` and faster."""
    for x in range(0, count, 48):
        for part in range(0, 48, 16):
            values = float32(int32(simd.load(pixels, x + part, 16)))
            unit = values * (257 / 65536) + values * (1 / 255 / 65536)  # rounds as values / 255 does
            simd.store(
                out, x + part, (unit - simd.load(mean_std, part, 16)) / simd.load(mean_std, 48 + part, 16)
            )


@kernel
def convert_layout(planar: Memory, packed: Memory, to_packed: bool) -> None:
    """Copy NCHW `planar` to NHWC `packed` if `to_packed`, else the reverse. torch and NumPy are slower."""
    area = planar.shape[2] * planar.shape[3]
    vectorized_count = area - area % PIXELS_PER_VECTOR
    for sample in range(len(planar)):
        planes = get_pointer(planar, sample * 3 * area)
        pixels = get_pointer(packed, sample * 3 * area)
        for x in range(0, vectorized_count, PIXELS_PER_VECTOR):
            if to_packed:
                red = simd.load(planes, x, PIXELS_PER_VECTOR)
                green = simd.load(planes, area + x, PIXELS_PER_VECTOR)
                simd.store(
                    pixels,
                    3 * x,
                    simd.interleave_rgb(red, green, simd.load(planes, 2 * area + x, PIXELS_PER_VECTOR)),
                )
            else:
                values = simd.load(pixels, 3 * x, 48)
                simd.store(planes, x, simd.extract_red(values))
                simd.store(planes, area + x, simd.extract_green(values))
                simd.store(planes, 2 * area + x, simd.extract_blue(values))
        for x in range(vectorized_count, area):
            for channel in range(3):
                if to_packed:
                    pixels[3 * x + channel] = planes[channel * area + x]
                else:
                    planes[channel * area + x] = pixels[3 * x + channel]
