"""The launch plan of a batch: a job for each crop, and the job of each group of threads.

The kernels take all geometry from the jobs, which are validated here, and none from the indexes.
"""

from typing import NamedTuple

import numpy as np

from dalideg.kernels.jpeg_decoder import layout
from dalideg.kernels.jpeg_decoder.index import get_oriented_sizes
from dalideg.kernels.jpeg_decoder.markers import is_supported_size
from dalideg.kernels.native import inline, kernel

GROUP_THREADS = 64  # threads that decode segments of one image, and share its tables
TILE_QUADS = 2048  # a quad is 4 consecutive RGB pixels; one thread block converts a tile

JOB_COLUMNS = 24
(
    ENTRIES_OFFSET,  # of the index's entries in the buffer, in 32-bit words
    FILE_OFFSET,  # likewise
    FILE_WORDS,
    HEIGHT,
    WIDTH,
    SAMPLING,
    RESTART_INTERVAL,
    SEGMENT_MCUS,
    IMAGE_MCU_COLUMNS,
    ORIGIN_Y,  # the stored position of the crop's first pixel
    ORIGIN_X,
    ROW_STEP,  # 1 or -1: the stored direction of the next row of the crop
    COLUMN_STEP,
    IS_TRANSPOSED,  # 1 if the crop's rows are stored columns
    CROP_HEIGHT,  # after orientation
    CROP_WIDTH,
    MCU_TOP,  # the MCUs that the crop depends on
    MCU_LEFT,
    MCU_ROWS,
    MCU_COLUMNS,
    FIRST_BLOCK,  # in the buffer of decoded 8x8 blocks
    FIRST_QUAD,  # in the output
    FIRST_GROUP,
    FIRST_TILE,
) = range(JOB_COLUMNS)


class Plan(NamedTuple):
    """`table` is `jobs` flattened, then the job index of each group, then the job index of each tile."""

    table: np.ndarray
    jobs: np.ndarray
    group_count: int
    tile_count: int
    block_count: int
    quad_count: int


def plan_batch(
    buffer_bytes: int, offsets: np.ndarray, headers: np.ndarray, regions: np.ndarray | None
) -> Plan:
    """Validate the arguments of `gpu.decode_files`, and return the plan for its kernels."""
    if regions is None:
        regions = np.zeros((len(headers), 4), np.int64)
        regions[:, 2:] = get_oriented_sizes(headers)
    jobs = np.empty((len(headers), JOB_COLUMNS), np.int64)
    index, *totals = _fill_jobs(buffer_bytes, offsets, headers, regions, jobs)
    if index < len(headers):
        raise ValueError(
            f"image {index} is invalid: header {headers[index].tolist()}, region {regions[index].tolist()} "
            f"and offsets {offsets[index].tolist()} in a buffer of {buffer_bytes} bytes"
        )
    group_count, tile_count = totals[:2]
    table = np.empty(jobs.size + group_count + tile_count, np.int64)
    table[: jobs.size] = jobs.reshape(-1)
    _fill_job_indices(jobs, FIRST_GROUP, table[jobs.size : jobs.size + group_count])
    _fill_job_indices(jobs, FIRST_TILE, table[jobs.size + group_count :])
    return Plan(table, jobs, *totals)


@inline
def _is_valid_header(header: np.ndarray) -> bool:
    height, width, sampling = header[layout.HEIGHT], header[layout.WIDTH], header[layout.SAMPLING]
    if not (
        header[layout.VERSION] == layout.FORMAT_VERSION
        and is_supported_size(height, width)
        and 0 <= sampling <= layout.GRAY
        and 1 <= header[layout.ORIENTATION] <= 8
        and 0 <= header[layout.RESTART_INTERVAL] <= 0xFFFF
        and 0 < header[layout.SEGMENT_MCUS] <= layout.MAX_SEGMENT_MCUS
    ):
        return False
    mcu_rows, mcu_columns = layout.count_mcus(height, width, sampling)
    index_bytes = layout.count_index_bytes(mcu_rows, mcu_columns, header[layout.SEGMENT_MCUS])
    return (
        header[layout.INDEX_BYTES] == index_bytes and 0 < header[layout.FILE_BYTES] <= layout.MAX_FILE_BYTES
    )


@inline
def _is_valid_span(buffer_bytes: int, offset: int, byte_count: int) -> bool:
    return offset >= 0 and offset % 4 == 0 and byte_count <= (buffer_bytes & -4) - offset


@inline
def _get_mcu_range(start: int, stop: int, size: int, shift: int) -> tuple[int, int]:
    """Return the first MCU and the MCU count along one axis. Upsampling needs a margin of one pixel."""
    first = max(start - shift, 0) >> (3 + shift)
    return first, (min(stop - 1 + shift, size - 1) >> (3 + shift)) + 1 - first


@inline
def _orient_crop(header: np.ndarray, region: np.ndarray, job: np.ndarray) -> tuple[int, int, int, int]:
    """Write the columns of `job` that describe the oriented `region`, and return its stored bounds."""
    orientation = header[layout.ORIENTATION]
    top, left, bottom, right = region[0], region[1], region[2], region[3]
    is_transposed = orientation >= 5
    job[CROP_HEIGHT], job[CROP_WIDTH] = bottom - top, right - left
    job[ROW_STEP], job[COLUMN_STEP], job[IS_TRANSPOSED] = 1, 1, is_transposed
    if orientation in (3, 4, 7, 8):
        side = header[layout.WIDTH if is_transposed else layout.HEIGHT]
        top, bottom, job[ROW_STEP] = side - bottom, side - top, -1
    if orientation in (2, 3, 6, 7):
        side = header[layout.HEIGHT if is_transposed else layout.WIDTH]
        left, right, job[COLUMN_STEP] = side - right, side - left, -1
    job[ORIGIN_Y + is_transposed] = top if job[ROW_STEP] == 1 else bottom - 1
    job[ORIGIN_X - is_transposed] = left if job[COLUMN_STEP] == 1 else right - 1
    return (left, top, right, bottom) if is_transposed else (top, left, bottom, right)


@kernel
def _fill_jobs(
    buffer_bytes: int, offsets: np.ndarray, headers: np.ndarray, regions: np.ndarray, jobs: np.ndarray
) -> tuple[int, int, int, int, int]:
    """Return the number of jobs before the first invalid one, and the four counts of `Plan`."""
    group_count = tile_count = block_count = quad_count = 0
    for index in range(len(jobs)):
        header, job = headers[index], jobs[index]
        height, width, sampling = header[layout.HEIGHT], header[layout.WIDTH], header[layout.SAMPLING]
        top, left, bottom, right = _orient_crop(header, regions[index], job)
        is_valid_region = 0 <= top < bottom <= height and 0 <= left < right <= width
        file_offset, index_offset = offsets[index, 0], offsets[index, 1]
        if not (
            is_valid_region
            and _is_valid_header(header)
            and _is_valid_span(buffer_bytes, file_offset, header[layout.FILE_BYTES])
            and _is_valid_span(buffer_bytes, index_offset, header[layout.INDEX_BYTES])
        ):
            return index, 0, 0, 0, 0
        segment_mcus = header[layout.SEGMENT_MCUS]
        image_mcu_rows, image_mcu_columns = layout.count_mcus(height, width, sampling)
        y_shift, x_shift = layout.get_chroma_shifts(sampling)
        mcu_top, mcu_rows = _get_mcu_range(top, bottom, height, y_shift)
        mcu_left, mcu_columns = _get_mcu_range(left, right, width, x_shift)

        job[ENTRIES_OFFSET] = (index_offset >> 2) + layout.FIRST_ENTRY_WORD
        job[FILE_OFFSET] = file_offset >> 2
        job[FILE_WORDS] = layout.divide_up(header[layout.FILE_BYTES], 4)
        job[HEIGHT], job[WIDTH], job[SAMPLING] = height, width, sampling
        job[RESTART_INTERVAL] = header[layout.RESTART_INTERVAL] or image_mcu_rows * image_mcu_columns
        job[SEGMENT_MCUS], job[IMAGE_MCU_COLUMNS] = segment_mcus, image_mcu_columns
        job[MCU_TOP], job[MCU_LEFT], job[MCU_ROWS], job[MCU_COLUMNS] = (
            mcu_top,
            mcu_left,
            mcu_rows,
            mcu_columns,
        )
        job[FIRST_BLOCK], job[FIRST_QUAD] = block_count, quad_count
        job[FIRST_GROUP], job[FIRST_TILE] = group_count, tile_count

        segment_columns = layout.divide_up(mcu_left + mcu_columns, segment_mcus) - mcu_left // segment_mcus
        crop_quads = layout.divide_up((bottom - top) * (right - left), 4)
        group_count += layout.divide_up(mcu_rows * segment_columns, GROUP_THREADS)
        tile_count += layout.divide_up(crop_quads, TILE_QUADS)
        block_count += mcu_rows * mcu_columns * layout.count_blocks(sampling)[1]
        quad_count += crop_quads
    return len(jobs), group_count, tile_count, block_count, quad_count


@kernel
def _fill_job_indices(jobs: np.ndarray, first_column: int, job_indices: np.ndarray) -> None:
    stop = len(job_indices)
    for index in range(len(jobs) - 1, -1, -1):
        for entry in range(jobs[index, first_column], stop):
            job_indices[entry] = index
        stop = jobs[index, first_column]
