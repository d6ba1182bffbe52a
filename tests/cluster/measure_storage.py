"""Time shards in a loopback S3 server against local shards and WebDataset: python measure_storage.py PHOTOS

It needs rclone and webdataset. Every loader decodes, crops to 224 px, applies JPEG and normalizes.
"""

import argparse
import asyncio
import multiprocessing
import os
import shutil
import statistics
import sys
import tarfile
import tempfile
import time
from collections import defaultdict
from functools import partial
from operator import itemgetter
from pathlib import Path
from types import SimpleNamespace

import psutil
import torch
import webdataset

import dalideg
from dalideg.commands.bench.baselines import MEAN, STD
from dalideg.commands.bench.file_baselines import PillowTransform, build_data_loader_workload
from dalideg.data.remote import requests

sys.path.append(str(Path(__file__).parents[1] / "support"))
from offline_environment import OFFLINE_ENVIRONMENT
from services import Service, find_free_port

SHARD_COUNT = 4
BATCH_SIZE = 64


def run_proxy(port, server_port, latency_seconds):
    """Forward connections, and delay each request by `latency_seconds`."""

    async def forward(reader, writer, delay_seconds):
        try:
            while content := await reader.read(1 << 20):
                await asyncio.sleep(delay_seconds)
                writer.write(content)
                await writer.drain()
        finally:
            writer.close()

    async def handle_client(client_reader, client_writer):
        reader, writer = await asyncio.open_connection("127.0.0.1", server_port, limit=1 << 20)
        directions = forward(client_reader, writer, latency_seconds), forward(reader, client_writer, 0)
        await asyncio.gather(*directions, return_exceptions=True)

    async def serve():
        await (await asyncio.start_server(handle_client, "127.0.0.1", port, backlog=256)).serve_forever()

    asyncio.run(serve())


def write_shards(photos, directory):
    paths = sorted(path for path in photos.rglob("*") if path.suffix.lower() in (".jpg", ".jpeg"))
    directory.mkdir(parents=True)
    for shard in range(SHARD_COUNT):
        with tarfile.open(directory / f"{shard}.tar", "w", dereference=True) as archive:
            for index in range(shard, len(paths), SHARD_COUNT):
                archive.add(paths[index], f"{index}.jpg")


def get_cpu_seconds(excluded_ids):
    processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
    return sum(sum(process.cpu_times()[:4]) for process in processes if process.pid not in excluded_ids)


def iterate_workloads(root, endpoint, run_webdataset):
    """Yield (name, function that returns an image count). A first epoch includes listing and indexing."""
    loaders = []

    def run_epoch(data=None):
        if data:
            augment = dalideg.Augment("jpeg", method="degraded")
            options = {"split": "all", "shuffle": True, "crop": "resized", "mean": MEAN, "std": STD}
            loaders[:] = [dalideg.Loader(data, augment, BATCH_SIZE, cache_gb=0, device="cpu", **options)]
        return sum(len(images) for images, _ in loaders[0])

    os.environ["AWS_ENDPOINT_URL"] = endpoint
    requests._connect.cache_clear()
    for name, data, capacity_gb in (
        ("local", root / "buckets" / "data", ""),
        ("S3", "s3://data", ""),
        ("S3 without a disk cache", "s3://data", "0"),
    ):
        shutil.rmtree(root / "cache", ignore_errors=True)
        os.environ["DALIDEG_DISK_CACHE_GB"] = capacity_gb
        yield f"{name}, first epoch", partial(run_epoch, data)
        yield f"{name}, later epoch", run_epoch
    yield "WebDataset", run_webdataset


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--latency_ms", type=float, default=0)
    arguments = parser.parse_args()
    multiprocessing.set_start_method("fork")
    with tempfile.TemporaryDirectory() as directory:
        root, server_port, port = Path(directory), find_free_port(), find_free_port()
        os.environ.update(OFFLINE_ENVIRONMENT, XDG_CACHE_HOME=str(root / "cache"))
        write_shards(arguments.photos, root / "buckets" / "data")
        command = ["rclone", "serve", "s3", root / "buckets", "--addr", f"127.0.0.1:{server_port}"]
        server = Service(command, root / "server.log", port=server_port)
        proxy = multiprocessing.Process(
            target=run_proxy, args=(port, server_port, arguments.latency_ms / 1000)
        )
        proxy.start()
        try:
            endpoint = f"http://127.0.0.1:{port}"
            urls = [f"{endpoint}/data/{shard}.tar" for shard in range(SHARD_COUNT)]
            samples = webdataset.WebDataset(urls, shardshuffle=SHARD_COUNT, empty_check=False).shuffle(100)
            dataset = samples.compose(partial(map, itemgetter("jpg")), partial(map, PillowTransform()))
            context = SimpleNamespace(device=torch.device("cpu"))
            run_webdataset = build_data_loader_workload(context, dataset, BATCH_SIZE)
            run_webdataset()  # starts the workers
            rates = defaultdict(list)
            get_client_seconds = partial(get_cpu_seconds, {server.process.pid, proxy.pid})
            for _ in range(arguments.repeats + 1):  # the first repeat warms up
                for name, workload in iterate_workloads(root, endpoint, run_webdataset):
                    start_time, start_cpu_seconds = time.perf_counter(), get_client_seconds()
                    image_count = workload()
                    seconds = time.perf_counter() - start_time, get_client_seconds() - start_cpu_seconds
                    rates[name].append([image_count / value for value in seconds])
        finally:
            server.kill()
            proxy.kill()
    print(f"{'Median':40}{'images/s':>10}{'per CPU second':>16}")
    for name, values in rates.items():
        wall_rate, cpu_rate = map(statistics.median, zip(*values[1:], strict=True))
        print(f"{name:40}{wall_rate:10.0f}{cpu_rate:16.0f}")


if __name__ == "__main__":
    main()
