"""Decoding of indexed files on a GPU, in two launches. Importing this needs CuPy."""

import numpy as np
import torch

from dalideg.base.transfer import upload
from dalideg.kernels import gpu
from dalideg.kernels.jpeg_decoder import jobs, layout
from dalideg.kernels.jpeg_decoder.color_kernel import convert_to_rgb
from dalideg.kernels.jpeg_decoder.segment_kernel import GROUPS_PER_THREAD_BLOCK, decode_segments
from dalideg.kernels.ragged import RaggedBatch


def decode_files(
    data: torch.Tensor, offsets: np.ndarray, headers: np.ndarray, regions: np.ndarray | None = None
) -> RaggedBatch:
    """Decode a batch of files on torch's current stream, without synchronizing.

    A damaged file or index gives wrong pixels, but no out-of-bounds access.

    Args:
        data: A contiguous one-dimensional uint8 tensor on the GPU that contains the files and their indexes.
        offsets: The int64 byte offsets in `data` of each file and of its index, which are multiples of 4.
        headers: The header of each index, on the host.
        regions: A (top, left, bottom, right) of each oriented image, or None for whole images.

    Returns:
        The oriented RGB crops. Each starts at a multiple of 12 bytes.
    """
    plan = jobs.plan_batch(len(data), offsets, headers, regions)
    output = data.new_empty(3 * plan.quad_count, dtype=torch.int32)
    if len(plan.jobs):
        words = data[: len(data) & -4].view(torch.int32)
        table = upload(plan.table, data.device)
        block_rows = data.new_empty(8 * plan.block_count, dtype=torch.int64)
        grid_size = layout.divide_up(plan.group_count, GROUPS_PER_THREAD_BLOCK)
        gpu.launch(decode_segments, grid_size, [words, table, block_rows], [plan.jobs.size, plan.group_count])
        tensors = [block_rows.view(torch.uint8), table, output]
        gpu.launch(convert_to_rgb, plan.tile_count, tensors, [plan.jobs.size + plan.group_count])
    sizes = plan.jobs[:, jobs.CROP_HEIGHT : jobs.CROP_WIDTH + 1].copy()
    return RaggedBatch(output.view(torch.uint8), 12 * plan.jobs[:, jobs.FIRST_QUAD], sizes)
