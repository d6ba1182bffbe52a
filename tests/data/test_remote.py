"""Data at URLs, against the same data on the local disk."""

import json
import multiprocessing
import os
import shutil

import fsspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from command_line import FAST_TRAINING_FLAGS, main, run_expecting_error
from hypothesis import given, settings
from hypothesis import strategies as st
from object_server import ObjectServer
from offline_environment import OFFLINE_ENVIRONMENT, SECRET_KEY
from references import generate_color_classes, save_class_directories
from shard_files import write_shard

from dalideg.base.errors import InputError, StorageError
from dalideg.base.urls import has_credentials, redact_credentials
from dalideg.data import disk_cache
from dalideg.data.disk_cache import DiskCache, get_disk_cache
from dalideg.data.readers import open_data, resolve_data_name
from dalideg.data.remote import requests, to_path
from dalideg.kernels.gather import ByteBatch


@pytest.fixture(scope="module")
def shared_server(tmp_path_factory):
    """Serve 24 images in each format, in the bucket `data`."""
    server = ObjectServer(tmp_path_factory.mktemp("buckets"))
    root = server.root / "data"
    images, labels = generate_color_classes(24)
    save_class_directories(root / "classes", images, [f"class {label}" for label in labels])
    files = sorted((root / "classes").glob("*/*.png"))
    shutil.copy(files[0], files[0].with_name("no-extension"))
    for name in ("shards", "parquet", "tables"):
        (root / name).mkdir()
    for index in range(3):
        part = files[index::3]
        write_shard(root / "shards" / f"part-{index}.tar", part)
        columns = {
            "image": [file.read_bytes() for file in part],
            "label": [file.parent.name for file in part],
        }
        pq.write_table(pa.table(columns), root / "parquet" / f"part-{index}.parquet", row_group_size=3)
    rows = [f"{file.relative_to(root / 'classes')},{file.parent.name}\n" for file in files]
    (root / "tables" / "labels.csv").write_text("path,label\n" + "".join(rows))
    (root / "tables" / "parent.csv").write_text("path,label\n" + "".join(f"../classes/{row}" for row in rows))
    np.savez(root / "arrays.npz", train_x=images, train_y=labels)
    for encoding in ("raw", "jpeg"):
        assert main("pack", "--data", root / "shards", "--encoding", encoding, "--out", root / encoding) == 0
    with pytest.MonkeyPatch.context() as patch:
        for name, value in (OFFLINE_ENVIRONMENT | {"AWS_ENDPOINT_URL": server.url}).items():
            patch.setenv(name, value)
        requests._connect.cache_clear()
        yield server
    server.shutdown()


@pytest.fixture
def server(shared_server, tmp_path, monkeypatch):
    """Start with an empty disk cache, and retry without waiting."""
    monkeypatch.setenv("DALIDEG_DISK_CACHE", str(tmp_path))
    monkeypatch.setattr(requests, "_INITIAL_BACKOFF_SECONDS", 0.001)
    shared_server.reads, shared_server.faults, shared_server.is_down = [], [], False
    return shared_server


def copy_format(server, name, tmp_path):
    """Return a copy of a format that a test may modify, and its URL."""
    directory = shutil.copytree(server.root / "data" / name, server.root / "data" / tmp_path.name)
    return directory, f"s3://data/{tmp_path.name}"


def read_samples(data):
    """Return the keys, classes and bytes, after checking that batched and prefetched reads agree."""
    split = open_data(data).split("all")
    split.source.prefetch(split.rows[::2])
    contents = [bytes(split.read(sample)) for sample in range(len(split))]
    if split.pixels is None:
        batch = ByteBatch.allocate(np.array(list(map(len, contents)))[::-1])
        assert split.source.read_batch(split.rows[::-1], batch).all()
        assert list(map(bytes, batch)) == contents[::-1]
    return split.keys(), [split.classes[label] for label in split.labels], contents


def get_cached_bytes(directory):
    return sum(path.stat().st_size for path in directory.rglob("*.data"))


STREAMED_FORMATS = ["classes", "shards", "shards/part-{0..2}.tar", "tables/parent.csv"]
FORMATS = [*STREAMED_FORMATS, "parquet", "raw", "jpeg", "arrays.npz", "classes::labels={}/tables/labels.csv"]


@pytest.mark.parametrize("name", FORMATS)
def test_every_format_in_s3_equals_its_local_copy_and_is_downloaded_once(server, name):
    local, remote = (f"{root}/{name.replace('{}', root)}" for root in (f"{server.root}/data", "s3://data"))
    expected = read_samples(local)
    assert read_samples(remote) == expected
    server.reads.clear()
    assert read_samples(remote) == expected
    assert {name for name, _ in server.reads if not name.endswith(".parquet")} <= {"no-extension"}


@pytest.mark.parametrize("capacity_bytes", [1, 30_000])
@pytest.mark.parametrize("name", ["classes", "shards"])
def test_data_larger_than_the_disk_cache_is_read_by_range(
    server, tmp_path, monkeypatch, name, capacity_bytes
):
    monkeypatch.setenv("DALIDEG_DISK_CACHE_GB", str(capacity_bytes / 1e9))
    assert read_samples(f"s3://data/{name}") == read_samples(server.root / "data" / name)
    assert get_cached_bytes(tmp_path) <= capacity_bytes


def test_parquet_row_groups_are_evicted_and_copied_again(server, tmp_path, monkeypatch):
    expected = read_samples(server.root / "data" / "parquet")
    capacity_bytes = get_cached_bytes(tmp_path) // 2
    shutil.rmtree(tmp_path / "disk-cache")
    monkeypatch.setenv("DALIDEG_DISK_CACHE_GB", str(capacity_bytes / 1e9))
    assert read_samples(server.root / "data" / "parquet") == expected
    assert 0 < get_cached_bytes(tmp_path) <= capacity_bytes


def test_pack_larger_than_the_disk_cache_is_refused(server, monkeypatch):
    monkeypatch.setenv("DALIDEG_DISK_CACHE_GB", "1e-6")
    with pytest.raises(StorageError, match=r"s3://data/raw/pixels\.npy needs .* DALIDEG_DISK_CACHE_GB"):
        open_data("s3://data/raw")


@pytest.mark.parametrize("name", ["classes", "shards/part-{0..2}.tar", "parquet"])
def test_http_memory_and_file_urls_equal_the_local_copy(server, name):
    root = server.root / "data"
    fsspec.filesystem("memory").put(str(root), "/copy", recursive=True)
    for prefix in (f"{server.url}/data", "memory://copy", f"file://{root}"):
        assert read_samples(f"{prefix}/{name}") == read_samples(root / name)
    fsspec.filesystem("memory").rm("/copy", recursive=True)


def test_directory_is_read_with_permission_to_list_only_its_prefix(server, monkeypatch):
    monkeypatch.setattr(server, "denies_missing_keys", True)
    assert read_samples("s3://data/shards") == read_samples(server.root / "data" / "shards")


def test_local_table_may_list_urls(server, tmp_path):
    table = (server.root / "data" / "tables" / "parent.csv").read_text()
    (tmp_path / "urls.csv").write_text(table.replace("../", "s3://data/"))
    assert read_samples(tmp_path / "urls.csv")[1:] == read_samples("s3://data/tables/parent.csv")[1:]


@pytest.mark.parametrize("protocol", ["s3", "http"])
@pytest.mark.parametrize("name", ["shards", "parquet"])
def test_cut_connections_and_server_errors_are_retried(server, name, protocol):
    server.faults = ["disconnect", "truncate", "unavailable"] * 2
    url = f"s3://data/{name}" if protocol == "s3" else f"{server.url}/data/{name}"
    assert read_samples(url) == read_samples(server.root / "data" / name)
    assert not server.faults


@pytest.mark.parametrize("change", ["replaced", "truncated", "deleted"])
@pytest.mark.parametrize("name", ["classes", "shards", "parquet"])
def test_object_that_changes_after_listing_is_named(server, tmp_path, name, change):
    directory, url = copy_format(server, name, tmp_path)
    split = open_data(url).split("all")
    shutil.rmtree(tmp_path / "disk-cache", ignore_errors=True)
    path = next(path for path in sorted(directory.rglob("*.*")) if path.name in split.location(0))
    content = path.read_bytes()
    if change == "deleted":
        path.unlink()
    else:
        path.write_bytes(content[::-1] if change == "replaced" else content[:3])
    with pytest.raises(StorageError, match=f"{url}/.*{path.name} (changed|was deleted) after it was listed"):
        split.read(0)


def test_replaced_shard_is_not_served_from_the_cache(server, tmp_path):
    directory, url = copy_format(server, "shards", tmp_path)
    before = read_samples(url)
    shutil.copy(directory / "part-1.tar", directory / "part-0.tar")
    assert before != read_samples(url) == read_samples(directory)
    (directory / "part-0.tar").write_bytes((directory / "part-1.tar").read_bytes()[:2048])
    with pytest.raises(InputError, match=f"{url}/part-0.tar is not a complete"):
        open_data(url)


@pytest.mark.parametrize("name", ["shards", "parquet", "jpeg"])
def test_truncated_files_in_the_disk_cache_are_replaced(server, tmp_path, name):
    expected = read_samples(f"s3://data/{name}")
    for path in tmp_path.rglob("*.data"):
        os.truncate(path, path.stat().st_size // 2)
    assert read_samples(f"s3://data/{name}") == expected


@pytest.mark.parametrize("protocol", ["s3", "http"])
def test_outage_and_denial_are_errors_and_a_missing_object_is_a_bad_file(server, monkeypatch, protocol):
    root = "s3://data" if protocol == "s3" else f"{server.url}/data"
    (server.root / "data" / "missing.csv").write_text("path,label\nmissing.png,a\n")
    with pytest.raises(FileNotFoundError, match=r"missing\.png"):
        open_data(f"{root}/missing.csv").split().read(0)
    monkeypatch.setenv("DALIDEG_STORAGE_TIMEOUT", "0")
    split = open_data(f"{root}/tables/parent.csv").split()
    assert split.source.byte_count(0)
    server.is_down = True
    with pytest.raises(StorageError, match="after retrying for 0 s"):
        split.read(0)
    server.is_down, server.faults = False, ["denied"]
    with pytest.raises(StorageError, match=r"\.png: .*(AccessDenied|403)"):
        split.read(0)


def test_run_from_s3_equals_a_local_run_and_stores_no_credentials(server, tmp_path, capsys):
    for data, name in ((server.root / "data" / "shards", "local"), ("s3://data/shards/", "remote")):
        flags = [*FAST_TRAINING_FLAGS, "--epochs", 1, "--cache_gb", 0, "--device", "cpu"]
        assert main("train", "--data", data, *flags, "--out", tmp_path / name) == 0
        assert main("eval", tmp_path / name, "--levels", 20, "--report", "false") == 0
    local, remote = tmp_path / "local", tmp_path / "remote"
    assert (remote / "curve.csv").read_text() == (local / "curve.csv").read_text()
    assert "data: s3://data/shards\n" in (remote / "config.yaml").read_text()
    assert json.loads((remote / "sweep.json").read_text())["data_name"] == "shards"
    assert not any(SECRET_KEY.encode() in path.read_bytes() for path in remote.iterdir())
    assert "out must be a local path" in run_expecting_error(capsys, "eval", remote, "--out", "s3://data/out")


@pytest.mark.parametrize(
    "url", ["s3://key:hunter/2@bucket/x", "ftp://me:hunter2@host:21/x", "https://host/x.tar?sig=hunter2"]
)
def test_credentials_in_a_url_are_refused_without_being_printed(url):
    for data in (url, f"classes:{url}", f"photos::labels={url}"):
        with pytest.raises(InputError, match="set credentials in the environment") as raised:
            resolve_data_name(data)
        assert "hunter" not in str(raised.value)


def test_ports_and_account_names_are_not_credentials(monkeypatch):
    assert not any(map(has_credentials, ["http://host:9000/a@2x.png", "abfs://container@account/x"]))
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", SECRET_KEY)
    assert redact_credentials(f"bad key {SECRET_KEY}") == "bad key ***"


@settings(max_examples=12)
@given(st.lists(st.tuples(st.integers(0, 9), st.booleans()), max_size=12))
def test_disk_cache_never_exceeds_its_capacity(tmp_path_factory, operations):
    cache = DiskCache(tmp_path_factory.mktemp("cache"), 100)
    for key, is_required in operations:
        content = bytes([key]) * 9 * key
        arguments = key, len(content), lambda file, content=content: file.write(content)
        path = cache.require(*arguments, "name") if is_required else cache.store(*arguments)
        assert get_cached_bytes(cache.directory) <= 100
        if path:
            with open(path, "rb") as file:
                assert file.read() == content


def test_disk_cache_evicts_only_the_least_recently_used_idle_files(tmp_path):
    cache = DiskCache(tmp_path, 100)
    paths = [cache.store(key, 30, lambda file: file.write(bytes(30))) for key in range(3)]
    for path, modification_time in ((paths[0], 2), (paths[1], 1)):
        os.utime(path, (0, modification_time))
    assert cache.store(3, 30, lambda file: file.write(bytes(30)))
    assert [bool(cache.find(key)) for key in range(4)] == [True, False, True, True]
    assert cache.store(4, 30, lambda file: file.write(bytes(30))) is None


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_concurrent_processes_write_a_cached_file_once(server, tmp_path, monkeypatch):
    monkeypatch.setattr(disk_cache, "_MIN_LOCKED_BYTES", 0)
    context = multiprocessing.get_context("fork")
    barrier, write_count = context.Barrier(3), context.Value("i")

    def write_slowly(file):
        with write_count.get_lock():
            write_count.value += 1
        context.Event().wait(0.1)
        file.write(b"abc")

    def store_file():
        barrier.wait()
        get_disk_cache().store("key", 3, write_slowly)

    processes = [context.Process(target=store_file) for _ in range(3)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    assert write_count.value == 1 and get_cached_bytes(tmp_path) == 3


def test_restoration_pairs_masks_and_coco_files_in_s3_equal_their_local_copies(server, tmp_path):
    from dalideg.data.annotations.detection import find_box_splits
    from dalideg.data.annotations.masks import find_masked_split, read_mask
    from dalideg.tasks.restore.pairs import open_pairs

    directory = server.root / "data" / tmp_path.name
    images = generate_color_classes(3)[0]
    paths = save_class_directories(directory, images, ["images"] * 3)
    save_class_directories(directory, images[..., 0] // 128, ["masks"] * 3)
    save_class_directories(directory, images[:, ::2, ::2], ["small"] * 3)
    coco = {
        "images": [{"id": index, "file_name": f"images/{path.name}"} for index, path in enumerate(paths)],
        "annotations": [{"id": 1, "image_id": 2, "category_id": 1, "bbox": [1, 2, 3, 4]}],
        "categories": [{"id": 1, "name": "cat"}],
    }
    (directory / "val.json").write_text(json.dumps(coco))

    def read_targets(root):
        pairs = open_pairs(f"{root}/images::inputs={root}/small", None, None, False)
        clean = open_pairs(f"clean:{root}/im*/*1.png", None, None, False).dataset.split("all")
        masked = find_masked_split(to_path(f"{root}/images"), to_path(f"{root}/masks"), None, {})
        boxes = find_box_splits(to_path(root), None)["val"]()
        pair = pairs.load(pairs.dataset.split("all"), 1, 1020)
        return *pair, clean.keys(), read_mask(masked, 1), boxes.objects, boxes.split.read(2)

    np.testing.assert_equal(read_targets(f"s3://data/{tmp_path.name}"), read_targets(str(directory)))
