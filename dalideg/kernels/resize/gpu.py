"""Resizing on a GPU: one launch computes a batch's weights, and one computes an output pixel per thread."""

import numpy as np
import torch
from cupyx import jit

from dalideg.base.transfer import upload
from dalideg.kernels import gpu
from dalideg.kernels.arithmetic import Memory
from dalideg.kernels.gpu import THREADS, compile_device_module, int32, int64, rawkernel
from dalideg.kernels.resize import arithmetic, tables
from dalideg.kernels.resize import weights as weights_module

ops = compile_device_module(arithmetic)
weight_functions = compile_device_module(weights_module)


def resize(
    images: torch.Tensor, requests: np.ndarray, descriptors: np.ndarray, weight_count: int, out: torch.Tensor
) -> None:
    heights, widths = descriptors[:, tables.OUT_SIDE], descriptors[:, tables.OUT_SIDE + 1]
    # One upload holds the descriptors and then the requests.
    table = upload(np.concatenate([descriptors.ravel(), requests.view(np.int64).ravel()]), out.device)
    weights = out.new_empty(weight_count, dtype=torch.int32)
    scratch = out.new_empty(weight_count, dtype=torch.float64)
    blocks_per_sample = -(-int((heights + widths).max()) // THREADS)
    gpu.launch(
        compute_weights,
        len(descriptors) * blocks_per_sample,
        [table, table.view(torch.float64), weights, scratch],
        [blocks_per_sample, descriptors.size],
    )
    blocks_per_sample = -(-int((heights * widths).max()) // THREADS)
    gpu.launch(
        resize_pixels,
        len(descriptors) * blocks_per_sample,
        [images, table, weights, out],
        [blocks_per_sample],
    )


@rawkernel
def compute_weights(
    descriptors: Memory,
    requests: Memory,
    weights: Memory,
    scratch: Memory,
    blocks_per_sample: int,
    requests_offset: int,
) -> None:
    """Write one row of a sample's vertical or horizontal weight table per thread."""
    sample = int32(jit.blockIdx.x) // blocks_per_sample
    descriptor = sample * tables.DESCRIPTOR_COLUMNS
    index = (int32(jit.blockIdx.x) - sample * blocks_per_sample) * THREADS + int32(jit.threadIdx.x)
    height = int32(descriptors[descriptor + tables.OUT_SIDE])
    axis = int32(index >= height)
    output = index - axis * height
    if descriptors[descriptor + tables.OWNS_TABLES] == 0:
        return
    if output >= descriptors[descriptor + tables.OUT_SIDE + axis]:
        return
    table = descriptors[descriptor + tables.TABLE + axis]
    stride = descriptors[descriptor + tables.STRIDE + axis]
    request = requests_offset + sample * tables.REQUEST_COLUMNS
    weight_functions.fill_table_rows(
        weights, table, stride, requests, request, axis, output, output + 1, scratch, table + output * stride
    )


@rawkernel
def resize_pixels(
    images: Memory, descriptors: Memory, weights: Memory, out: Memory, blocks_per_sample: int
) -> None:
    sample = int32(jit.blockIdx.x) // blocks_per_sample
    descriptor = sample * tables.DESCRIPTOR_COLUMNS
    pixel = (int32(jit.blockIdx.x) - sample * blocks_per_sample) * THREADS + int32(jit.threadIdx.x)
    width = int32(descriptors[descriptor + tables.OUT_SIDE + 1])
    y = pixel // width
    if y >= descriptors[descriptor + tables.OUT_SIDE]:
        return
    vertical_entry = descriptors[descriptor + tables.TABLE] + y * descriptors[descriptor + tables.STRIDE]
    horizontal_entry = (
        descriptors[descriptor + tables.TABLE + 1]
        + (pixel - y * width) * descriptors[descriptor + tables.STRIDE + 1]
    )
    red = 0
    green = 0
    blue = 0
    for row in range(weights[vertical_entry + tables.TAPS]):
        line = (
            int64(weights[vertical_entry + tables.FIRST] + row)
            * descriptors[descriptor + tables.SOURCE_WIDTH]
        )
        start = descriptors[descriptor + tables.SOURCE] + 3 * (
            line + weights[horizontal_entry + tables.FIRST]
        )
        row_red = 0
        row_green = 0
        row_blue = 0
        for tap in range(weights[horizontal_entry + tables.TAPS]):
            weight = weights[horizontal_entry + tables.WEIGHTS + tap]
            row_red = ops.add_weighted(row_red, images[start + 3 * tap], weight)
            row_green = ops.add_weighted(row_green, images[start + 3 * tap + 1], weight)
            row_blue = ops.add_weighted(row_blue, images[start + 3 * tap + 2], weight)
        row_weight = weights[vertical_entry + tables.WEIGHTS + row]
        red = ops.add_weighted(red, ops.accumulator_to_pixel(row_red), row_weight)
        green = ops.add_weighted(green, ops.accumulator_to_pixel(row_green), row_weight)
        blue = ops.add_weighted(blue, ops.accumulator_to_pixel(row_blue), row_weight)
    offset = descriptors[descriptor + tables.TARGET] + 3 * pixel
    out[offset] = np.uint8(ops.accumulator_to_pixel(red))
    out[offset + 1] = np.uint8(ops.accumulator_to_pixel(green))
    out[offset + 2] = np.uint8(ops.accumulator_to_pixel(blue))
