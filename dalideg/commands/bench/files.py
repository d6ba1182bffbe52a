"""Benchmarks of loading JPEG files (streamed, cached and packed) against stock DALI and torchvision."""

import os
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from dalideg.base.threads import get_thread_count
from dalideg.commands.bench.augmentation import BenchmarkContext, ResultRow, build_epoch_workload
from dalideg.commands.bench.baselines import MEAN, STD, is_installed
from dalideg.commands.bench.end_to_end import build_loader
from dalideg.commands.bench.file_baselines import PillowDataset, build_data_loader_workload, select_stock_dali
from dalideg.commands.bench.timing import Workload, limit_cores
from dalideg.commands.pack.flags import DEFAULT_SHORT_SIDE
from dalideg.data.buffer_sizes import COMPRESSED_CACHE_MARGIN
from dalideg.data.dataset import Dataset
from dalideg.data.decoder import BadFiles, DecodedBatch, Decoder
from dalideg.data.indexed_decoder import IndexedDecoder
from dalideg.data.pack_writer import write_pack
from dalideg.data.readers import open_data
from dalideg.data.source import FileSource
from dalideg.data.split import Split
from dalideg.engines.pixels import Normalization
from dalideg.loading.augment import Augment
from dalideg.loading.cache import ImageCache, get_cache_capacity
from dalideg.loading.crop_config import DEFAULT_IMAGE_SIZE, get_decode_regions, resolve_crop_config
from dalideg.loading.pipeline import BatchPipeline

CACHE_GB = 16
SLOW_WORKLOAD_FILES = 4096  # an epoch of the workloads that the host's decoding limits
STAGE_FILES = 1024


def build_file_workload(bench: BenchmarkContext, split: Split, **options: Any) -> Workload:
    """Return one epoch of a random resized crop, a flip and a JPEG quality per sample."""
    batch_size = bench.get_batch_size(DEFAULT_IMAGE_SIZE)
    options |= {"crop": "resized", "image_size": DEFAULT_IMAGE_SIZE}
    return build_epoch_workload(
        build_loader(bench, split, Augment("jpeg", "degraded"), batch_size, **options)
    )


def _run_first_epoch(bench: BenchmarkContext, paths: list[str], decoder: str) -> int:
    """Load files of which nothing is known yet. The time includes creating the loader."""
    split = Split.from_source("sample", FileSource("", paths))
    return build_file_workload(bench, split, cache_gb=0, decoder=decoder)()


def _pack(split: Split, directory: Path, encoding: str) -> Split:
    """Pack the distinct samples of `split`, and repeat them as it does."""
    _, first_ids, ids = np.unique(split.rows, return_index=True, return_inverse=True)
    directory.mkdir()
    dataset = Dataset("", {"test": split.take("test", first_ids)})
    write_pack(dataset, "", directory, DEFAULT_SHORT_SIDE, BadFiles("error"), encoding)
    return open_data(directory).split().take("sample", ids)


def _list_decoders(bench: BenchmarkContext) -> list[str]:
    return ["dali", "indexed"] if bench.device.type == "cuda" else ["dali"]


def _list_modes(
    bench: BenchmarkContext, split: Split, directory: Path
) -> dict[str, tuple[Split, dict[str, Any]]]:
    """Return the data and the loader's options for each way to load `split` on this device."""
    is_gpu = bench.device.type == "cuda"
    capacity = get_cache_capacity(CACHE_GB, bench.device)
    modes: dict[str, tuple[Split, dict[str, Any]]] = {}
    if split.pixels is None:
        modes["streamed"] = split, {"cache_gb": 0, "decoder": "dali"}
        decoded_bytes = sum(3 * height * width for height, width in split.sizes())
        if is_gpu:
            indexed = {"cache_gb": 0, "decoder": "indexed"}
            modes["streamed, indexed"] = split, indexed
            if isinstance(split.read(0), bytes):
                modes["jpeg pack, indexed"] = _pack(split, directory / "jpeg", "jpeg"), indexed
            # A cache just too small for the decoded images holds the compressed files.
            compressed_capacity = min(decoded_bytes - 3, capacity)
            if (
                split.get_byte_counts(np.arange(len(split))).sum() * COMPRESSED_CACHE_MARGIN
                < compressed_capacity
            ):
                modes["cached compressed"] = split, indexed | {"cache_gb": compressed_capacity / 1e9}
        if decoded_bytes <= capacity:
            modes["cached"] = split, {"cache_gb": CACHE_GB}
    pack = _pack(split, directory / "raw", "raw")
    if not is_gpu:
        return modes | {"raw pack": (pack, {})}
    if pack.pixels is not None and pack.pixels.nbytes <= capacity:
        modes["raw pack, cached"] = pack, {"cache_gb": CACHE_GB}
    return modes | {"raw pack, streamed": (pack, {"cache_gb": 0})}


def _time_stages(bench: BenchmarkContext, split: Split, decoder_name: str) -> list[ResultRow]:
    """Time each stage of streaming files alone, after the first epoch. In a loader they overlap."""
    decoder: Any = Decoder(split, bench.device, BadFiles("error").record)
    if decoder_name == "indexed":
        decoder = IndexedDecoder(split, bench.device, BadFiles("error").record, 0)
    crop_config = resolve_crop_config(split, "resized", DEFAULT_IMAGE_SIZE)
    pipeline = BatchPipeline(ImageCache(split, bench.device, cache_gb=0), crop_config, "fused")
    windows = partial(crop_config.sample_training_windows, seed=0, epoch=0)
    augment, normalization = Augment("jpeg", "degraded"), Normalization(MEAN, STD)
    ids = np.arange(min(len(split), STAGE_FILES))
    list(map(len, decoder.iterate_decoded([ids])))

    def decode(encoded: Any) -> DecodedBatch:
        return decoder.decode(
            encoded, lambda sizes, ids: get_decode_regions(windows(sizes, ids), sizes, crop_config)
        )

    def render(chunk: Any) -> Any:
        plan = augment.plan(chunk.ids, 0, np.array([crop_config.size]), padded=False)
        return pipeline.render(chunk, plan, normalization)

    encoded = list(decoder.read([ids]))
    decoded = list(map(decode, encoded))
    resized = [pipeline.resize_batch(batch, windows) for batch in decoded]
    stages: dict[str, Callable[[], Iterator[Any]]] = {
        "read": lambda: decoder.read([ids]),
        "decode": lambda: map(decode, encoded),
        "resize": lambda: (pipeline.resize_batch(batch, windows) for batch in decoded),
        "degrade and normalize": lambda: map(render, resized),
    }

    def run_stage(name: str) -> int:
        deque(stages[name](), maxlen=0)
        return len(ids)

    rows = bench.measure_rows({f"{decoder_name}: {name}": partial(run_stage, name) for name in stages})
    return [
        {key: row[key] for key in ("contender", "device", "threads")}
        | {"unit": "us", "median": 1e6 / row["median"], "low": 1e6 / row["high"], "high": 1e6 / row["low"]}
        for row in rows
    ]


def benchmark_files(bench: BenchmarkContext) -> Iterator[list[ResultRow]]:
    """Time JPEG files to normalized, JPEG-degraded 224 px batches, and then each stage per image."""
    split = bench.inputs.files
    batch_size = bench.get_batch_size(DEFAULT_IMAGE_SIZE)
    has_dali = is_installed("nvidia.dali")
    if not has_dali and split.pixels is None:
        return
    paths = [split.location(sample) for sample in range(len(split))]
    has_paths = has_dali and all(map(os.path.isfile, set(paths)))
    with TemporaryDirectory() as directory:
        modes = _list_modes(bench, split, Path(directory))
        core_counts = (1, get_thread_count()) if bench.device.type == "cpu" else (4, 16)
        for count in sorted({min(count, get_thread_count()) for count in core_counts}):
            with limit_cores(count):
                workloads, note = {}, ""
                if has_paths:
                    workloads["stock DALI"], note = select_stock_dali(bench, paths, batch_size)
                    for decoder in _list_decoders(bench):
                        name = "dalideg, first epoch" + ", indexed" * (decoder == "indexed")
                        workloads[name] = partial(
                            _run_first_epoch, bench, paths[:SLOW_WORKLOAD_FILES], decoder
                        )
                for mode, (mode_split, options) in modes.items():
                    workloads[f"dalideg, {mode}"] = build_file_workload(bench, mode_split, **options)
                if split.pixels is None and isinstance(split.read(0), bytes):
                    dataset = PillowDataset(split.read, min(len(split), SLOW_WORKLOAD_FILES))
                    workloads["torchvision"] = build_data_loader_workload(bench, dataset, batch_size)
                rows = bench.extend_timeout().measure_rows(
                    workloads, degradation="jpeg", size=DEFAULT_IMAGE_SIZE, batch=batch_size
                )
            rows[0]["note"] = note
            for row in rows[1:]:
                row["note"] = "{:.2f}x {} ({:.2f} to {:.2f}) on {} cores".format(
                    1 / row["ratio"], rows[0]["contender"], 1 / row["ratio_high"], 1 / row["ratio_low"], count
                )
            yield rows
    for decoder in _list_decoders(bench) if split.pixels is None else ():
        yield _time_stages(bench, split, decoder)
