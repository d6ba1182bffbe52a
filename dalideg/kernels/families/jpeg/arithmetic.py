"""The integer round trip of a baseline 4:2:0 JPEG codec, without the lossless entropy coding."""

from dalideg.kernels.arithmetic import (
    Memory,
    clamp,
    descale,
    int32,
    multiply_add,
    multiply_high,
    narrow_to_int16,
)

BlockLine = tuple[int, int, int, int, int, int, int, int]


def rgb_to_ycbcr(red: int, green: int, blue: int) -> tuple[int, int, int]:
    """Convert RGB to YCbCr as libjpeg does. Channel differences reduce each sum to two terms."""
    center = (128 << 16) - 1
    return (
        green + narrow_to_int16(descale(multiply_add(red - green, 19595, blue - green, 7471), 16)),
        narrow_to_int16(descale(multiply_add(blue - red, 11059, blue - green, 21709) + center, 16)),
        narrow_to_int16(descale(multiply_add(red - green, 27439, red - blue, 5329) + center, 16)),
    )


def ycbcr_to_rgb(luma: int, stored_cb: int, stored_cr: int) -> tuple[int, int, int]:
    """Convert YCbCr to RGB as libjpeg does. Integer parts of factors are added separately, to fit int16."""
    cb = stored_cb - 128
    cr = stored_cr - 128
    return (
        clamp(luma + cr + narrow_to_int16(descale(multiply_add(cb, 0, cr, 26345), 16)), 0, 255),
        clamp(luma - cr + narrow_to_int16(descale(multiply_add(cb, -22554, cr, 18734), 16)), 0, 255),
        clamp(luma + cb + cb + narrow_to_int16(descale(multiply_add(cb, -14942, cr, 0), 16)), 0, 255),
    )


def downsample_chroma(sum_of_four: int, column: int) -> int:
    """Average a 2x2 chroma block from its sum, with libjpeg's alternating rounding bias."""
    return (sum_of_four + 1 + (column & 1)) >> 2


def get_chroma_neighbor(position: int, count: int, smooth: int) -> int:
    """Return the index of the second-nearest of `count` chroma samples to the pixel at `position`."""
    return clamp((position >> 1) + smooth * (2 * (position & 1) - 1), 0, count - 1)


def is_chroma_interpolated(width: int) -> int:
    """Return 1 if chroma is interpolated. libjpeg replicates chroma that is at most 2 samples wide."""
    return int32(width > 4)


def blend_chroma(near: int, far: int) -> int:
    """Return the unnormalized 3:1 weighted sum of the nearest and second-nearest chroma samples."""
    return 3 * near + far


def upsample_chroma(near: int, far: int, odd: int) -> int:
    """Interpolate a chroma value horizontally, between two vertical results of `blend_chroma`."""
    return (blend_chroma(near, far) + 8 - odd) >> 4


def rotate_even(a: int, b: int) -> tuple[int, int]:
    """Apply the even-part rotation of the DCT of Loeffler, Ligtenberg and Moschytz (1989)."""
    return multiply_add(a, 10703, b, 4433), multiply_add(a, 4433, b, -10704)


def rotate_odd(a: int, b: int, c: int, d: int) -> tuple[int, int, int, int]:
    """Apply the odd part of the same DCT. It serves the forward and the inverse transform."""
    return (
        multiply_add(a, -11363, b, 9633) + multiply_add(c, -6436, d, 2260),
        multiply_add(a, 9633, b, 2261) + multiply_add(c, -11362, d, 6437),
        multiply_add(a, -6436, b, -11362) + multiply_add(c, -2259, d, 9633),
        multiply_add(a, 2260, b, 6437) + multiply_add(c, 9633, d, 11363),
    )


def load_line(block: Memory, start: int, step: int) -> BlockLine:
    """Load one row or column of a block: 8 values from `start`, with stride `step`."""
    return (
        block[start],
        block[start + step],
        block[start + 2 * step],
        block[start + 3 * step],
        block[start + 4 * step],
        block[start + 5 * step],
        block[start + 6 * step],
        block[start + 7 * step],
    )


def forward_dct(block: Memory, start: int, step: int, bits: int) -> None:
    """Apply the 8-point DCT in place to one row or column, and scale the result down by 2**bits."""
    x0, x1, x2, x3, x4, x5, x6, x7 = load_line(block, start, step)
    y2, y6 = rotate_even(x0 + x7 - x3 - x4, x1 + x6 - x2 - x5)
    y7, y5, y3, y1 = rotate_odd(x3 - x4, x2 - x5, x1 - x6, x0 - x7)
    outer = x0 + x7 + x3 + x4
    inner = x1 + x6 + x2 + x5
    block[start] = narrow_to_int16(descale(multiply_add(outer, 8192, inner, 8192), bits))
    block[start + step] = narrow_to_int16(descale(y1, bits))
    block[start + 2 * step] = narrow_to_int16(descale(y2, bits))
    block[start + 3 * step] = narrow_to_int16(descale(y3, bits))
    block[start + 4 * step] = narrow_to_int16(descale(multiply_add(outer, 8192, inner, -8192), bits))
    block[start + 5 * step] = narrow_to_int16(descale(y5, bits))
    block[start + 6 * step] = narrow_to_int16(descale(y6, bits))
    block[start + 7 * step] = narrow_to_int16(descale(y7, bits))


def store_butterfly(block: Memory, first: int, second: int, even: int, odd: int, bits: int) -> None:
    """Store (even + odd) >> bits at index `first`, and (even - odd) >> bits at index `second`."""
    block[first] = narrow_to_int16((even + odd) >> bits)
    block[second] = narrow_to_int16((even - odd) >> bits)


def inverse_dct(block: Memory, start: int, step: int, bits: int) -> None:
    """Apply the 8-point inverse DCT in place to one row or column, and scale the result down by 2**bits."""
    y0, y1, y2, y3, y4, y5, y6, y7 = load_line(block, start, step)
    even0, even1 = rotate_even(y2, y6)
    odd3, odd2, odd1, odd0 = rotate_odd(y7, y5, y3, y1)
    half = 1 << (bits - 1)
    outer = multiply_add(y0, 8192, y4, 8192) + half
    inner = multiply_add(y0, 8192, y4, -8192) + half
    store_butterfly(block, start, start + 7 * step, outer + even0, odd0, bits)
    store_butterfly(block, start + step, start + 6 * step, inner + even1, odd1, bits)
    store_butterfly(block, start + 2 * step, start + 5 * step, inner - even1, odd2, bits)
    store_butterfly(block, start + 3 * step, start + 4 * step, outer - even0, odd3, bits)


def quantize_coefficient(coefficient: int, step: int, reciprocal: int, shift: int) -> int:
    """Round `coefficient` / 8 to a multiple of `step`, dividing by `reciprocal` and `shift`."""
    sign = coefficient >> 15
    numerator = ((coefficient ^ sign) - sign + 4 * step) >> 3
    magnitude = (multiply_high(numerator + numerator, reciprocal) >> shift) * step
    return (magnitude ^ sign) - sign


def encode_row(block: Memory, start: int, step: int) -> None:
    """Run pass 1 of 3: the forward DCT of one row of samples, from which 128 has been subtracted."""
    forward_dct(block, start, step, 11)


def requantize_column(block: Memory, start: int, step: int, table: Memory, entry: int) -> None:
    """Run pass 2 of 3: the forward DCT, quantization and inverse DCT of one column.

    `table[entry]` is the quantization step of the column's first coefficient.
    """
    forward_dct(block, start, step, 15)
    for row in range(8):
        index = start + row * step
        table_index = entry + 8 * row
        block[index] = quantize_coefficient(
            block[index], table[table_index], table[table_index + 64], table[table_index + 128]
        )
    inverse_dct(block, start, step, 11)


def decode_row(block: Memory, start: int, step: int) -> tuple[int, int, int, int]:
    """Run pass 3 of 3: the inverse DCT of one row. Return its 8 samples as 4 little-endian byte pairs."""
    inverse_dct(block, start, step, 18)
    x0, x1, x2, x3, x4, x5, x6, x7 = load_line(block, start, step)
    return pack_samples(x0, x1), pack_samples(x2, x3), pack_samples(x4, x5), pack_samples(x6, x7)


def pack_samples(first: int, second: int) -> int:
    """Add 128 to two samples, clamp them to 0..255, and pack them into 16 bits."""
    return clamp(first + 128, 0, 255) | (clamp(second + 128, 0, 255) << 8)
