"""Write a dataset as a pack. `readers.packs` defines the format, and reads it."""

import io
import os
from pathlib import Path
from typing import BinaryIO

import numpy as np
import torch

from dalideg.base.errors import InputError
from dalideg.base.files import encode_json, encode_npz
from dalideg.base.progress import track_progress
from dalideg.data.dataset import HELD_OUT_FRACTION, Dataset
from dalideg.data.decoder import BadFiles, DecodedBatch, Decoder
from dalideg.data.digests import compute_digests, compute_stamps, record_digests
from dalideg.data.jpeg_indexes import build_oriented_indexes
from dalideg.data.readers import packs
from dalideg.data.split import Split
from dalideg.kernels.gather import ByteBatch
from dalideg.kernels.resize import resize
from dalideg.kernels.resize.tables import BICUBIC

Columns = dict[str, np.ndarray]  # of the pack's index, with one row per sample


def write_pack(
    dataset: Dataset,
    source_name: str,
    directory: Path,
    short_side: int,
    bad_files: BadFiles,
    encoding: str = "raw",
) -> Path:
    """Write `dataset` into an empty directory.

    Args:
        dataset: The data.
        source_name: The `--data` value that reopens it.
        directory: The pack's directory.
        short_side: The shorter side to which `raw` downscales larger images, or 0.
        bad_files: The handler and record of bad files.
        encoding: "raw" or "jpeg".

    Returns:
        The path of the file that holds the images.
    """
    path = directory / packs.DATA_FILES[encoding]
    with open(path, "wb") as file:
        start = file.write(_encode_npy_header(0))
        tables = [
            _write_split(file, name, split, short_side, bad_files, encoding)
            for name, split in dataset.splits.items()
        ]
        length = file.tell() - start
        file.seek(0)
        file.write(_encode_npy_header(length))
        file.flush()
        os.fsync(file.fileno())
    index = {name: np.concatenate([table[name] for table in tables]) for name in tables[0]}
    is_downscaled = (index.pop("native_sizes") != index["sizes"]).any()
    undivided = dataset.undivided
    if undivided is not None and bad_files:  # so that it holds out the images that its source does
        index["held_out"] = dataset.select_held_out(undivided, HELD_OUT_FRACTION)
    first_split = next(iter(dataset.splits.values()))
    metadata = {
        "source": source_name,
        "encoding": encoding,
        "short_side": short_side if is_downscaled else None,
        "classes": dataset.classes,
        "class_folders": first_split.class_directories,
        "mirrorable": dataset.mirrorable,
        "labels": {"has_labels": first_split.has_labels, "is_flat_folder": first_split.is_flat_directory},
        "bad_files": bad_files,
    }
    (directory / packs.INDEX_FILE).write_bytes(encode_npz(**index))
    (directory / packs.METADATA_FILE).write_bytes(encode_json(metadata))
    packs.record_verified(path)
    return path


def _encode_npy_header(length: int) -> bytes:
    """Return the .npy header of a uint8 vector. Its size is independent of `length`."""
    file = io.BytesIO()
    np.lib.format.write_array_header_1_0(file, {"descr": "|u1", "fortran_order": False, "shape": (length,)})
    return file.getvalue()


def _write_split(
    file: BinaryIO, name: str, split: Split, short_side: int, bad_files: BadFiles, encoding: str
) -> Columns:
    """Append a split's images. A bad file keeps its row, with zeros."""
    stamps = compute_stamps(split)  # first, so that a change while it is being read is noticed
    columns: Columns = {}
    decoder = Decoder(split, torch.device("cpu"), bad_files.record)
    with track_progress(f"Packing {split.name}", len(split)) as advance:
        for batch in decoder.iterate_decoded([np.arange(len(split))]):
            record_digests(split, batch)
            rows = (
                _write_pixels(file, batch, short_side)
                if encoding == "raw"
                else _write_files(file, batch, split)
            )
            for column, values in (rows | {"native_sizes": batch.sizes}).items():
                if column not in columns:
                    columns[column] = np.zeros((len(split), *values.shape[1:]), values.dtype)
                columns[column][batch.ids] = values
            advance(len(batch.ids))
    split.check_has_valid_images(int(columns["sizes"].all(axis=1).sum()))
    return columns | {
        "splits": np.full(len(split), name),
        "keys": np.array(split.keys()),
        "labels": split.labels,
        "digests": split.source.headers["digest"][split.rows],
        "stamps": stamps,
    }


def _write_pixels(file: BinaryIO, batch: DecodedBatch, short_side: int) -> Columns:
    shorter = batch.sizes.min(axis=1, keepdims=True)
    sizes = batch.sizes * np.minimum(shorter, short_side or shorter) // shorter
    resized = resize(batch.images, sizes, BICUBIC)
    file.write(resized.flat.data)
    return {"sizes": sizes, "checksums": compute_digests(resized)}


def _write_files(file: BinaryIO, batch: DecodedBatch, split: Split) -> Columns:
    """Append the bytes that `batch` was decoded from, each file followed by its index."""
    rows = split.rows[batch.ids]
    headers = split.source.headers[rows]
    if not headers["length"].all():
        location = split.location(batch.ids[headers["length"].argmin()])
        raise InputError(f"encoding jpeg stores image files, and {location} is pixels; use --encoding raw")
    files = ByteBatch.allocate(headers["length"])
    is_intact = split.source.read_batch(rows, files) & (files.compute_checksums() == headers["checksum"])
    if not is_intact.all():
        raise InputError(f"{split.location(batch.ids[is_intact.argmin()])} changed while it was being packed")
    indexes = build_oriented_indexes(files)
    records = [np.concatenate(pair) for pair in zip(files, indexes, strict=True)]
    file.writelines(record.data for record in records)
    return {
        "sizes": batch.sizes,
        "checksums": compute_digests(records),
        "lengths": np.column_stack([files.lengths, indexes.lengths]),
    }
