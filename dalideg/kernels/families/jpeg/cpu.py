"""The JPEG round trip on a CPU. The DCT processes one block per 16-bit SIMD lane.

A plane is stored as one strip of 8 rows, with its block rows concatenated, so that consecutive blocks are
adjacent for any image width. Each chroma row holds Cb and then Cr, which gives it the pitch of a luma row.
"""

import numpy as np

from dalideg.kernels import simd
from dalideg.kernels.arithmetic import Memory, int16, int32, uint8
from dalideg.kernels.families.jpeg import arithmetic as ops
from dalideg.kernels.layout import JPEG_TABLE_SIZE, VALUES
from dalideg.kernels.native import (
    allocate_on_stack,
    cast_pointer,
    get_pointer,
    inline,
    inline_module_functions,
    jit_function,
    round_up,
)
from dalideg.kernels.simd import unpack_high, unpack_low
from dalideg.kernels.simd_multiply import INT16_LANES

inline_module_functions(ops)

PIXELS_PER_VECTOR = 32
_RGB = np.arange(3 * PIXELS_PER_VECTOR).reshape(PIXELS_PER_VECTOR, 3)
_extract_red, _extract_green, _extract_blue = (simd.make_shuffle(_RGB[:, channel]) for channel in range(3))
_broadcast_first_pixel = simd.make_shuffle(np.resize(_RGB[0], 4 * PIXELS_PER_VECTOR))
_interleave_planes = simd.make_shuffle(
    2 * np.arange(PIXELS_PER_VECTOR)[:, None] + (0, 1, 2 * PIXELS_PER_VECTOR)
)
STRIP_GAP = 8 * INT16_LANES  # the DCT may run this far past the end of a plane


@inline
def get_strip_stride(height: int, width: int) -> int:
    """Return the distance in bytes between two rows of the strip."""
    # The strip's rows would evict each other from the cache at a power of two.
    return (
        round_up(round_up(width, PIXELS_PER_VECTOR) * (round_up(height, 16) * 3 // 16) + 2 * STRIP_GAP, 128)
        + 64
    )


def get_scratch_size(height: int, width: int, level_columns: int) -> int:
    return 8 * get_strip_stride(height, width)


@inline
def get_plane_row(plane: Memory, y: int, pitch: int, strip_stride: int) -> Memory:
    """Return a pointer to row `y` of a plane in the strip layout."""
    return get_pointer(plane, (y & 7) * strip_stride + (y >> 3) * pitch)


def degrade_rows(
    image: Memory,
    out: Memory,
    height: int,
    width: int,
    top: int,
    bottom: int,
    row: Memory,
    level: Memory,
    normals: Memory,
    scratch: Memory,
) -> None:
    """Write rows `top` to `bottom` of the image's JPEG round trip into the same rows of `out`."""
    pitch = round_up(width, PIXELS_PER_VECTOR)
    strip_stride = get_strip_stride(height, width)
    luma = scratch
    chroma = get_pointer(scratch, round_up(height, 16) // 8 * pitch + STRIP_GAP)
    # Upsampling reads one chroma row beyond the requested rows.
    first = max(top - 1, 0) // 16 * 16
    last = round_up(min(bottom + 1, height), 16)
    split_planes(image, luma, chroma, first, last, height, width, strip_stride)
    requantize_blocks(
        luma, top // 8 * pitch, (bottom + 7) // 8 * pitch, strip_stride, get_pointer(level, VALUES)
    )
    requantize_blocks(
        chroma,
        first // 16 * pitch,
        last // 16 * pitch,
        strip_stride,
        get_pointer(level, VALUES + JPEG_TABLE_SIZE),
    )
    merge_planes(luma, chroma, out, top, bottom, height, width, strip_stride)


@jit_function
def split_planes(
    image: Memory,
    luma: Memory,
    chroma: Memory,
    top: int,
    bottom: int,
    height: int,
    width: int,
    strip_stride: int,
) -> None:
    """Convert RGB rows to a luma plane and a downsampled chroma plane, padding with the last row."""
    pitch = round_up(width, PIXELS_PER_VECTOR)
    for y in range(top, bottom, 2):
        chroma_row = get_plane_row(chroma, y >> 1, pitch, strip_stride)
        if y >= height:
            for x in range(0, pitch, PIXELS_PER_VECTOR):
                above = simd.load(get_plane_row(luma, y - 1, pitch, strip_stride), x, PIXELS_PER_VECTOR)
                simd.store(get_plane_row(luma, y, pitch, strip_stride), x, above)
                simd.store(get_plane_row(luma, y + 1, pitch, strip_stride), x, above)
                above = simd.load(
                    get_plane_row(chroma, (y >> 1) - 1, pitch, strip_stride), x, PIXELS_PER_VECTOR
                )
                simd.store(chroma_row, x, above)
            continue
        for x in range(0, width, PIXELS_PER_VECTOR):
            blue = red = simd.broadcast(int16(0), PIXELS_PER_VECTOR)
            for line in range(y, y + 2):
                luma_values, cb, cr = load_ycbcr(
                    get_pointer(image, min(line, height - 1) * width * 3), x, width
                )
                simd.store(get_plane_row(luma, line, pitch, strip_stride), x, luma_values)
                blue = blue + cb
                red = red + cr
            simd.store(chroma_row, x >> 1, downsample_row(blue))
            simd.store(chroma_row, (pitch + x) >> 1, downsample_row(red))


@inline
def load_ycbcr(row: Memory, x: int, width: int) -> tuple[int, int, int]:
    """Load one vector of pixels from column `x` as YCbCr, repeating the last pixel beyond `width`."""
    pixels = simd.load(row, 3 * x, 128)
    if x + PIXELS_PER_VECTOR > width:
        last = _broadcast_first_pixel(simd.load(row, 3 * (width - 1), 4))
        inside_mask = uint8((simd.arange(128) - 3 * (width - x)) >> 31)
        pixels = last ^ ((last ^ pixels) & inside_mask)
    return ops.rgb_to_ycbcr(
        int16(_extract_red(pixels)), int16(_extract_green(pixels)), int16(_extract_blue(pixels))
    )


@inline
def downsample_row(sums_of_two: int) -> int:
    """Downsample chroma horizontally, given the sums of two rows."""
    pairs = simd.bitcast(sums_of_two, np.int32)
    return ops.downsample_chroma((pairs & 0xFFFF) + (pairs >> 16), simd.arange(16))


@inline
def unpack_vectors(a: int, b: int, c: int, d: int) -> tuple[int, int, int, int]:
    """Run one round of a transpose. Three rounds sort block rows by column, and two more restore them."""
    return unpack_low(a, c), unpack_high(a, c), unpack_low(b, d), unpack_high(b, d)


@jit_function
def requantize_blocks(plane: Memory, start: int, stop: int, strip_stride: int, table: Memory) -> None:
    """Apply the DCT, quantization and inverse DCT in place to strip columns `start` to `stop`."""
    block = allocate_on_stack(64, simd.broadcast(int16(0), INT16_LANES))
    for x in range(start, stop, 8 * INT16_LANES):
        for row in range(8):
            words = cast_pointer(get_pointer(plane, row * strip_stride + x), np.int16)
            pairs = (
                simd.load(words, 0, INT16_LANES),
                simd.load(words, INT16_LANES, INT16_LANES),
                simd.load(words, 2 * INT16_LANES, INT16_LANES),
                simd.load(words, 3 * INT16_LANES, INT16_LANES),
            )
            pairs = unpack_vectors(*unpack_vectors(*unpack_vectors(*pairs)))
            for pair in range(4):
                block[8 * row + 2 * pair] = (pairs[pair] & 255) - 128
                block[8 * row + 2 * pair + 1] = ((pairs[pair] >> 8) & 255) - 128
            ops.encode_row(block, 8 * row, 1)
        for column in range(8):
            ops.requantize_column(block, column, 8, table, column)
        for row in range(8):
            words = cast_pointer(get_pointer(plane, row * strip_stride + x), np.int16)
            pairs = unpack_vectors(*unpack_vectors(*ops.decode_row(block, 8 * row, 1)))
            for pair in range(4):
                simd.store(words, pair * INT16_LANES, pairs[pair])


@jit_function
def merge_planes(
    luma: Memory,
    chroma: Memory,
    out: Memory,
    top: int,
    bottom: int,
    height: int,
    width: int,
    strip_stride: int,
) -> None:
    """Upsample the chroma and convert to RGB. The last vector of a row overruns into the next row."""
    pitch = round_up(width, PIXELS_PER_VECTOR)
    smooth = ops.is_chroma_interpolated(width)
    last = pitch - PIXELS_PER_VECTOR
    first_mask = get_blend_mask(0, width)
    last_mask = get_blend_mask(last, width)
    interior_mask = simd.broadcast(int16(1), PIXELS_PER_VECTOR)
    for y in range(top, bottom):
        luma_values = get_plane_row(luma, y, pitch, strip_stride)
        near = get_plane_row(chroma, y >> 1, pitch, strip_stride)
        far = get_plane_row(
            chroma, ops.get_chroma_neighbor(y, (height + 1) >> 1, smooth), pitch, strip_stride
        )
        for x in range(0, pitch, PIXELS_PER_VECTOR):
            blend_mask = last_mask if x == last else first_mask if x == 0 else interior_mask
            red, green, blue = ops.ycbcr_to_rgb(
                int16(simd.load(luma_values, x, PIXELS_PER_VECTOR)),
                load_upsampled_chroma(near, far, x >> 1, blend_mask),
                load_upsampled_chroma(near, far, (pitch + x) >> 1, blend_mask),
            )
            simd.store(out, (y * width + x) * 3, interleave_rgb(red, green, blue))


@inline
def get_blend_mask(x: int, width: int) -> int:
    """Return 1 for each pixel from column `x` that has a second chroma column to blend, and else 0."""
    columns = simd.arange(PIXELS_PER_VECTOR) + x
    return int16(
        (
            ops.get_chroma_neighbor(columns, (width + 1) >> 1, ops.is_chroma_interpolated(width))
            - (columns >> 1)
        )
        & 1
    )


@inline
def interleave_rgb(red: int, green: int, blue: int) -> int:
    return _interleave_planes(
        simd.concatenate(simd.bitcast(red | (green << 8), np.uint8), simd.bitcast(blue, np.uint8))
    )


@inline
def load_alternating(row: Memory, even: int, odd: int) -> int:
    """Load samples from offset `even` into the even lanes, and from offset `odd` into the odd lanes."""
    pairs = int32(simd.load(row, even, 16)) | (int32(simd.load(row, odd, 16)) << 16)
    return simd.bitcast(pairs, np.int16)


@inline
def load_upsampled_chroma(near: Memory, far: Memory, start: int, blend_mask: int) -> int:
    """Interpolate a vector of chroma values from two rows. `blend_mask` is 0 for pixels at an edge."""
    nearest = ops.blend_chroma(load_alternating(near, start, start), load_alternating(far, start, start))
    second_nearest = ops.blend_chroma(
        load_alternating(near, start - 1, start + 1), load_alternating(far, start - 1, start + 1)
    )
    return ops.upsample_chroma(
        nearest, nearest + (second_nearest - nearest) * blend_mask, int16(simd.arange(PIXELS_PER_VECTOR) & 1)
    )
