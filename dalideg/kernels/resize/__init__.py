"""Resizing: a horizontal and then a vertical pass, with Pillow's fixed-point rounding after each.

Each device computes the weights from one source, so both give the same pixels. DALI's CPU resize takes as
long as decoding.
"""

from typing import Any

import numpy as np

from dalideg.base.threads import get_thread_count, parallel_for
from dalideg.kernels.native import as_read_only
from dalideg.kernels.ragged import RaggedBatch, allocate_bytes_like, get_consecutive_starts
from dalideg.kernels.resize import cpu, tables

MIN_VALUES_PER_TASK = 1 << 17


def resize(
    images: RaggedBatch,
    sizes: Any,
    interpolations: Any,
    windows: Any = None,
    regions: tuple[Any, Any] | None = None,
) -> RaggedBatch:
    """Resize a window of each image. Each argument has one value for all images, or one per image.

    Args:
        images: The uint8 RGB inputs.
        sizes: The output (height, width).
        interpolations: A filter code from `tables`, such as `BICUBIC`.
        windows: The (top, left, bottom, right) to resample. The default, and the only choice for `AREA`,
            is the whole image.
        regions: If `images` are crops of the images that `windows` refer to, the crops' (top, left) and the
            full images' (height, width).

    Returns:
        The resized images, on the device of `images`.
    """
    requests = np.zeros((len(images), tables.REQUEST_COLUMNS))
    corners, full_sizes = regions or (0, images.sizes)
    if windows is None:
        requests[:, tables.STOP : tables.STOP + 2] = full_sizes
    else:
        requests[:, : tables.STOP + 2] = windows
    requests[:, tables.INPUT_SIZE : tables.INPUT_SIZE + 2] = full_sizes
    requests[:, tables.OUTPUT_SIZE : tables.OUTPUT_SIZE + 2] = sizes
    requests[:, tables.CROP_OFFSET : tables.CROP_OFFSET + 2] = corners
    requests[:, tables.INTERPOLATION] = interpolations
    out_sizes = requests[:, tables.OUTPUT_SIZE : tables.OUTPUT_SIZE + 2].astype(np.int64)
    starts, total_bytes = get_consecutive_starts(out_sizes, 3)
    out = RaggedBatch(allocate_bytes_like(images.flat, total_bytes), starts, out_sizes)
    if not len(images):
        return out
    buffer_layouts = np.array([images.starts, images.sizes[:, 1], starts]).T.copy()

    if not isinstance(images.flat, np.ndarray):
        from dalideg.kernels.resize import gpu

        gpu.resize(images.flat, requests, *cpu.describe_images(requests, buffer_layouts), out.flat)
        return out
    source = as_read_only(images.flat)

    def resize_chunk(chunk: slice) -> None:
        descriptors, weight_count = cpu.describe_images(requests[chunk], buffer_layouts[chunk])
        weights = cpu.compute_weights(requests[chunk], descriptors, weight_count)
        cpu.resize(source, descriptors, weights, out.flat)

    parallel_for(resize_chunk, len(images), min(total_bytes // MIN_VALUES_PER_TASK, 4 * get_thread_count()))
    return out
