"""The index pass, which validates a batch of JPEG files on the host, in parallel and without the GIL."""

import numpy as np

from dalideg.base.threads import get_thread_count, parallel_for
from dalideg.kernels.gather import ByteBatch
from dalideg.kernels.jpeg_decoder import huffman, layout
from dalideg.kernels.jpeg_decoder.markers import parse_markers
from dalideg.kernels.jpeg_decoder.scan import index_scan
from dalideg.kernels.jpeg_decoder.status import Status
from dalideg.kernels.native import as_read_only, kernel

SEGMENT_WIDTH = 64  # pixels; a segment adds 8 bytes to the index, and one GPU thread decodes it
HEADER_BYTES = 4 * layout.HEADER_COLUMNS
_MAX_INDEX_BYTES_PER_FILE_BYTE = 8  # bounds the memory that a false size in a frame header can claim


def build_indexes(files: ByteBatch, segment_width: int = SEGMENT_WIDTH) -> tuple[np.ndarray, ByteBatch]:
    """Validate and index `files`.

    Args:
        files: The content of each file.
        segment_width: The width of a segment in pixels, a multiple of 16.

    Returns:
        Each file's `Status`, and its index, which is empty unless the status is `OK`.
    """
    flat = as_read_only(files.flat)
    spans = np.column_stack([files.starts, files.lengths, np.zeros(len(files), np.int64)])
    headers = np.zeros((len(files), layout.HEADER_COLUMNS), np.int32)
    tables = np.zeros((len(files), huffman.EXPANDED_TABLE_LENGTH), np.uint16)
    statuses = _parse_files(flat, spans, segment_width, headers, tables)
    indexes = ByteBatch.allocate(headers[:, layout.INDEX_BYTES])
    indexes.flat[:] = 0  # the padding is stored too

    def index_files(part: slice) -> None:
        _index_files(
            flat, spans[part], headers[part], tables[part], statuses[part], indexes.flat, indexes.starts[part]
        )

    parallel_for(index_files, len(files), 8 * get_thread_count())
    indexes.lengths[statuses != Status.OK] = 0
    return statuses, indexes


def read_headers(indexes: ByteBatch) -> np.ndarray:
    """Return the int32 header of each index, or zeros for an empty one."""
    headers = np.zeros((len(indexes), layout.HEADER_COLUMNS), np.int32)
    lengths = HEADER_BYTES * (indexes.lengths >= HEADER_BYTES)
    out = ByteBatch(headers.view(np.uint8).ravel(), HEADER_BYTES * np.arange(len(indexes)), lengths)
    ByteBatch(indexes.flat, indexes.starts, lengths).copy_to(out)
    return headers


def get_oriented_sizes(headers: np.ndarray) -> np.ndarray:
    """Return each image's int64 (height, width) after its EXIF orientation."""
    sizes = headers[:, layout.HEIGHT : layout.WIDTH + 1].astype(np.int64)
    return np.where(headers[:, layout.ORIENTATION, None] >= 5, sizes[:, ::-1], sizes)


@kernel
def _parse_files(
    flat: np.ndarray, spans: np.ndarray, segment_width: int, headers: np.ndarray, tables: np.ndarray
) -> np.ndarray:
    """Fill `headers`, `tables` and the last column of each (start, length, scan offset). Return statuses."""
    statuses = np.empty(len(spans), np.uint8)
    for index, span in enumerate(spans):
        header = headers[index]
        status, span[2] = parse_markers(flat[span[0] : span[0] + span[1]], header, tables[index])
        if status == Status.OK:
            sampling = header[layout.SAMPLING]
            mcu_rows, mcu_columns = layout.count_mcus(header[layout.HEIGHT], header[layout.WIDTH], sampling)
            segment_mcus = segment_width >> (3 + layout.get_chroma_shifts(sampling)[1])
            index_bytes = layout.count_index_bytes(mcu_rows, mcu_columns, segment_mcus)
            if (
                span[1] > layout.MAX_FILE_BYTES
                or index_bytes > _MAX_INDEX_BYTES_PER_FILE_BYTE * span[1] + 4096
            ):
                status = Status.UNSUPPORTED_SIZE
            else:
                header[layout.VERSION] = layout.FORMAT_VERSION
                header[layout.INDEX_BYTES] = index_bytes
                header[layout.FILE_BYTES] = span[1]
                header[layout.SEGMENT_MCUS] = segment_mcus
        statuses[index] = status.value
    return statuses


@kernel
def _index_files(
    flat: np.ndarray,
    spans: np.ndarray,
    headers: np.ndarray,
    tables: np.ndarray,
    statuses: np.ndarray,
    out: np.ndarray,
    out_starts: np.ndarray,
) -> None:
    """Write each file's index at its offset in `out`, and update its status."""
    for index, (start, length, scan_offset) in enumerate(spans):
        if statuses[index] != Status.OK.value:
            continue
        target = out[out_starts[index] : out_starts[index] + headers[index, layout.INDEX_BYTES]]
        target_header, target_tables = target.view(np.int32), target[HEADER_BYTES:].view(np.uint16)
        for column in range(layout.HEADER_COLUMNS):
            target_header[column] = headers[index, column]
        for entry in range(layout.TABLE_LENGTH):
            target_tables[entry] = tables[index, entry]
        huffman.fill_lookup_tables(tables[index], 0, 0, 1)
        entries = target.view(np.uint32)[layout.FIRST_ENTRY_WORD :]
        file = flat[start : start + length]
        statuses[index] = index_scan(file, scan_offset, headers[index], tables[index], entries).value
