"""Resizing on a CPU. Bands of rows are transposed, so that both passes are weighted sums of vectors."""

import numpy as np

from dalideg.kernels import simd
from dalideg.kernels.arithmetic import Memory, int32, uint8
from dalideg.kernels.native import (
    allocate_on_stack,
    copy_bytes,
    get_pointer,
    inline,
    inline_module_functions,
    jit_function,
    kernel,
    round_up,
)
from dalideg.kernels.resize import arithmetic as ops
from dalideg.kernels.resize import tables
from dalideg.kernels.resize import weights as weight_functions
from dalideg.kernels.resize.tables import FIRST, TAPS, WEIGHTS

inline_module_functions(ops)
inline_module_functions(weight_functions)

BAND_ROWS = 32
_extract_upper_rows = simd.make_shuffle(range(16))
_extract_lower_rows = simd.make_shuffle(range(16, BAND_ROWS))


@inline
def transpose_block(block: Memory) -> None:
    """Transpose in place two 16x16 byte matrices that are stored side by side in 16 vectors."""
    other = allocate_on_stack(16, block[0])
    for _ in range(2):
        for index in range(8):
            other[2 * index] = simd.unpack_low(block[index], block[index + 8])
            other[2 * index + 1] = simd.unpack_high(block[index], block[index + 8])
        for index in range(8):
            block[2 * index] = simd.unpack_low(other[index], other[index + 8])
            block[2 * index + 1] = simd.unpack_high(other[index], other[index + 8])


@jit_function
def rows_to_band(image: Memory, pitch: int, rows: int, length: int, band: Memory) -> None:
    """Transpose `rows` image rows of `length` bytes into `band`, without reading beyond them."""
    if length < 16:
        for y in range(rows):
            for x in range(length):
                band[BAND_ROWS * x + y] = image[y * pitch + x]
        return
    block = allocate_on_stack(16, simd.broadcast(uint8(0), BAND_ROWS))
    for step in range(0, length, 16):
        x = min(step, length - 16)
        for y in range(16):
            upper = simd.load(image, min(y, rows - 1) * pitch + x, 16)
            block[y] = simd.concatenate(upper, simd.load(image, min(y + 16, rows - 1) * pitch + x, 16))
        transpose_block(block)
        for column in range(16):
            simd.store(band, BAND_ROWS * (x + column), block[column])


@jit_function
def band_to_rows(band: Memory, length: int, image: Memory, pitch: int) -> None:
    """Transpose `band` back into image rows of `length` bytes."""
    block = allocate_on_stack(16, simd.broadcast(uint8(0), BAND_ROWS))
    for x in range(0, length, 16):
        for column in range(16):
            block[column] = simd.load(band, BAND_ROWS * (x + column), BAND_ROWS)
        transpose_block(block)
        for y in range(16):
            simd.store(image, y * pitch + x, _extract_upper_rows(block[y]))
            simd.store(image, (y + 16) * pitch + x, _extract_lower_rows(block[y]))


@inline
def store_weighted_sum(samples: Memory, stride: int, weights: Memory, tap_count: int, out: Memory) -> None:
    """Write the weighted sum of three consecutive vectors, which in a band are the channels of a pixel."""
    first = second = third = simd.broadcast(int32(0), BAND_ROWS)
    for tap in range(tap_count):
        first = ops.add_weighted(first, simd.load(samples, tap * stride, BAND_ROWS), weights[tap])
        second = ops.add_weighted(
            second, simd.load(samples, tap * stride + BAND_ROWS, BAND_ROWS), weights[tap]
        )
        third = ops.add_weighted(
            third, simd.load(samples, tap * stride + 2 * BAND_ROWS, BAND_ROWS), weights[tap]
        )
    simd.store(out, 0, ops.accumulator_to_pixel(first))
    simd.store(out, BAND_ROWS, ops.accumulator_to_pixel(second))
    simd.store(out, 2 * BAND_ROWS, ops.accumulator_to_pixel(third))


@inline
def get_source_range(table: Memory, stride: int, count: int) -> tuple[int, int]:
    """Return the (start, stop) range of source indices that a weight table reads."""
    last = get_pointer(table, (count - 1) * stride)
    return table[FIRST], last[FIRST] + last[TAPS]


@inline
def get_max_tap_count(table: Memory, stride: int, count: int) -> int:
    tap_count = 0
    for output in range(count):
        tap_count = max(tap_count, table[output * stride + TAPS])
    return tap_count


@jit_function
def copy_nearest(
    images: Memory, descriptor: Memory, vertical_table: Memory, horizontal_table: Memory, out: Memory
) -> None:
    """Resize an image whose output pixels each have one source pixel."""
    height, width = descriptor[tables.OUT_SIDE], descriptor[tables.OUT_SIDE + 1]
    vertical_stride, horizontal_stride = descriptor[tables.STRIDE], descriptor[tables.STRIDE + 1]
    for y in range(height):
        row = vertical_table[y * vertical_stride + FIRST]
        target = get_pointer(out, descriptor[tables.TARGET] + 3 * width * y)
        if y and row == vertical_table[(y - 1) * vertical_stride + FIRST]:
            copy_bytes(target, get_pointer(target, -3 * width), 3 * width)
            continue
        source = get_pointer(images, descriptor[tables.SOURCE] + 3 * row * descriptor[tables.SOURCE_WIDTH])
        for x in range(width):
            column = horizontal_table[x * horizontal_stride + FIRST]
            copy_bytes(get_pointer(target, 3 * x), get_pointer(source, 3 * column), 3)


@kernel
def describe_images(requests: np.ndarray, buffer_layouts: np.ndarray) -> tuple[np.ndarray, int]:
    """Return the descriptors of `requests`, and the total length of their weight tables.

    `buffer_layouts` has the SOURCE, SOURCE_WIDTH and TARGET columns. Equal consecutive requests share tables.
    """
    descriptors = np.empty((len(requests), tables.DESCRIPTOR_COLUMNS), np.int64)
    weight_count = 0
    for index, request in enumerate(requests):
        descriptor = descriptors[index]
        for column in range(tables.OWNS_TABLES):
            descriptor[column] = buffer_layouts[index, column]
        owns_tables = index == 0
        for column in range(tables.REQUEST_COLUMNS):
            owns_tables |= request[column] != requests[index - 1, column]
        descriptor[tables.OWNS_TABLES] = owns_tables
        for axis in range(2):
            count = int(request[tables.OUTPUT_SIZE + axis])
            scale = (request[tables.STOP + axis] - request[tables.START + axis]) / count
            support = weight_functions.get_support(scale, int(request[tables.INTERPOLATION]))
            stride = WEIGHTS + int(2 * support) + 2
            descriptor[tables.OUT_SIDE + axis] = count
            descriptor[tables.STRIDE + axis] = stride
            descriptor[tables.TABLE + axis] = (
                weight_count if owns_tables else descriptors[index - 1, tables.TABLE + axis]
            )
            weight_count += owns_tables * count * stride
    return descriptors, weight_count


@kernel
def compute_weights(requests: np.ndarray, descriptors: np.ndarray, weight_count: int) -> np.ndarray:
    """Return the weight tables of `descriptors`. Weights beyond a row's tap count are zero."""
    weights = np.zeros(weight_count, np.int32)
    scratch = np.empty(descriptors[:, tables.STRIDE :].max())
    for index, descriptor in enumerate(descriptors):
        for axis in range(2 * descriptor[tables.OWNS_TABLES]):
            weight_functions.fill_table_rows(
                get_pointer(weights, 0),
                descriptor[tables.TABLE + axis],
                descriptor[tables.STRIDE + axis],
                get_pointer(requests, 0),
                index * tables.REQUEST_COLUMNS,
                axis,
                0,
                descriptor[tables.OUT_SIDE + axis],
                get_pointer(scratch, 0),
                0,
            )
    scratch[0] = 0  # pointers do not keep an array alive
    return weights


@kernel
def resize(images: Memory, descriptors: Memory, weights: Memory, out: Memory) -> None:
    """Resize the image of each row of `descriptors` into `out`."""
    scratch = np.empty(0, np.uint8)
    for descriptor in descriptors:
        height = descriptor[tables.OUT_SIDE]
        width = descriptor[tables.OUT_SIDE + 1]
        vertical_table = get_pointer(weights, descriptor[tables.TABLE])
        horizontal_table = get_pointer(weights, descriptor[tables.TABLE + 1])
        vertical_stride = descriptor[tables.STRIDE]
        horizontal_stride = descriptor[tables.STRIDE + 1]
        top, bottom = get_source_range(vertical_table, vertical_stride, height)
        left, right = get_source_range(horizontal_table, horizontal_stride, width)
        # Using the same tap count for every column avoids branch mispredictions.
        tap_count = get_max_tap_count(horizontal_table, horizontal_stride, width)
        if tap_count == 1 and get_max_tap_count(vertical_table, vertical_stride, height) == 1:
            copy_nearest(images, descriptor, vertical_table, horizontal_table, out)
            continue

        pitch = round_up(3 * width, 3 * BAND_ROWS)
        band_bytes = 3 * BAND_ROWS * (right - left + tap_count)
        required_bytes = band_bytes + (BAND_ROWS + round_up(bottom - top, BAND_ROWS)) * pitch
        if len(scratch) < required_bytes:
            scratch = np.empty(required_bytes, np.uint8)
        band = get_pointer(scratch, 0)
        results = get_pointer(band, band_bytes)
        intermediate = get_pointer(results, BAND_ROWS * pitch)

        source_pitch = 3 * descriptor[tables.SOURCE_WIDTH]
        for y in range(top, bottom, BAND_ROWS):
            source = get_pointer(images, descriptor[tables.SOURCE] + y * source_pitch + 3 * left)
            rows_to_band(source, source_pitch, min(BAND_ROWS, bottom - y), 3 * (right - left), band)
            for x in range(width):
                entry = get_pointer(horizontal_table, x * horizontal_stride)
                samples = get_pointer(band, 3 * BAND_ROWS * (entry[FIRST] - left))
                store_weighted_sum(
                    samples,
                    3 * BAND_ROWS,
                    get_pointer(entry, WEIGHTS),
                    tap_count,
                    get_pointer(results, 3 * BAND_ROWS * x),
                )
            band_to_rows(results, 3 * width, get_pointer(intermediate, (y - top) * pitch), pitch)
        for y in range(height):
            entry = get_pointer(vertical_table, y * vertical_stride)
            samples = get_pointer(intermediate, (entry[FIRST] - top) * pitch)
            for x in range(0, 3 * width, 3 * BAND_ROWS):
                store_weighted_sum(
                    get_pointer(samples, x),
                    pitch,
                    get_pointer(entry, WEIGHTS),
                    entry[TAPS],
                    get_pointer(results, x),
                )
            copy_bytes(get_pointer(out, descriptor[tables.TARGET] + 3 * width * y), results, 3 * width)
        scratch[0] = 0  # pointers do not keep an array alive, so this must come after their last use
