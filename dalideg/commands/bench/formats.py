"""Benchmarks of streaming shards, Parquet and tables, each against the loader that is usual for it."""

import io
import tarfile
from collections.abc import Callable, Iterator
from functools import partial
from operator import itemgetter
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import pandas as pd

from dalideg.base.threads import get_thread_count
from dalideg.commands.bench.augmentation import BenchmarkContext, ResultRow
from dalideg.commands.bench.baselines import is_installed
from dalideg.commands.bench.file_baselines import PillowDataset, PillowTransform, build_data_loader_workload
from dalideg.commands.bench.files import SLOW_WORKLOAD_FILES, build_file_workload
from dalideg.data.readers import open_data
from dalideg.loading.crop_config import DEFAULT_IMAGE_SIZE

ROW_GROUP_SIZE = 100  # as on the Hugging Face Hub
# The library that the baseline needs, and a function that returns its dataset
Baseline = tuple[str, Callable[[], Any]]


def _write_shards(files: list[bytes], directory: Path) -> tuple[Path, Baseline]:
    """Write a shard for each of the baseline's workers."""
    paths = [directory / f"{index:04}.tar" for index in range(min(get_thread_count(), len(files)))]
    for shard, path in enumerate(paths):
        with tarfile.open(path, "w") as archive:
            for index in range(shard, len(files), len(paths)):
                member = tarfile.TarInfo(f"{index}.jpg")
                member.size = len(files[index])
                archive.addfile(member, io.BytesIO(files[index]))

    def open_dataset() -> Any:
        import webdataset

        shards = webdataset.WebDataset(list(map(str, paths)), shardshuffle=len(paths), empty_check=False)
        return shards.shuffle(100).compose(partial(map, itemgetter("jpg")), partial(map, PillowTransform()))

    return directory, ("webdataset", open_dataset)


def _read_parquet_row(rows: Any, index: int) -> bytes:
    return rows[index]["image"]["bytes"]


def _write_parquet(files: list[bytes], directory: Path) -> tuple[Path, Baseline]:
    path = directory / "images.parquet"
    table = pd.DataFrame(
        {"image": [{"bytes": file, "path": f"{index}.jpg"} for index, file in enumerate(files)]}
    )
    table.to_parquet(path, row_group_size=ROW_GROUP_SIZE)

    def open_dataset() -> Any:
        import datasets

        rows = datasets.Dataset.from_parquet(str(path), cache_dir=str(directory / "cache"))
        return PillowDataset(partial(_read_parquet_row, rows), len(rows))

    return path, ("datasets", open_dataset)


def _read_listed_file(paths: list[Path], index: int) -> bytes:
    return paths[index].read_bytes()


def _write_table(files: list[bytes], directory: Path) -> tuple[Path, Baseline]:
    paths = [directory / f"{index}.jpg" for index in range(len(files))]
    for path, file in zip(paths, files, strict=True):
        path.write_bytes(file)
    pd.DataFrame({"path": [path.name for path in paths], "label": "image"}).to_csv(
        directory / "images.csv", index=False
    )
    return directory / "images.csv", (
        "torchvision",
        partial(PillowDataset, partial(_read_listed_file, paths), len(paths)),
    )


def benchmark_formats(bench: BenchmarkContext) -> Iterator[list[ResultRow]]:
    """Time the job of `files` from shards, Parquet and a table, streamed, against a DataLoader on each."""
    split = bench.inputs.files
    files = [split.read(sample) for sample in range(min(len(split), SLOW_WORKLOAD_FILES))]
    encoded_files = [file for file in files if isinstance(file, bytes)]
    if len(encoded_files) < len(files) or not is_installed("nvidia.dali"):
        print("Not measured: this job needs image files, and DALI.")
        return
    batch_size = bench.get_batch_size(DEFAULT_IMAGE_SIZE)
    writers = {"shards": _write_shards, "table": _write_table}
    if is_installed("pyarrow"):
        writers["Parquet"] = _write_parquet
    for name, write in writers.items():
        with TemporaryDirectory() as directory:
            path, (library, open_dataset) = write(encoded_files, Path(directory))
            workloads = {
                f"dalideg, {name}": build_file_workload(bench, open_data(path).split("all"), cache_gb=0)
            }
            if is_installed(library):
                workloads[library] = build_data_loader_workload(bench, open_dataset(), batch_size)
            else:
                print(f"Not installed, so not measured: {library}.")
            rows = bench.measure_rows(
                workloads, degradation="jpeg", size=DEFAULT_IMAGE_SIZE, batch=batch_size
            )
            workloads.clear()  # ends the workers before their files are deleted
        yield rows
