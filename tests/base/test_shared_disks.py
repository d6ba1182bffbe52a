"""Locks, downloads and signals on clusters."""

import errno
import fcntl
import multiprocessing
import os
import signal
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from references import generate_color_classes, save_class_directories

from dalideg.base import locks, signals
from dalideg.base.errors import InputError
from dalideg.data.readers import open_data
from dalideg.runs.output_directory import LOCK_FILE, OutputDirectory


@pytest.fixture(params=[errno.ENOSYS, errno.ENOLCK])
def directory_without_flock(request, tmp_path, monkeypatch):
    def raise_unsupported(*_):
        raise OSError(request.param, os.strerror(request.param))

    monkeypatch.setattr(fcntl, "flock", raise_unsupported)
    monkeypatch.setattr(locks, "LEASE_SECONDS", 0.5)
    return OutputDirectory(tmp_path)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("host", ["this", "another"])
def test_lock_of_a_killed_process_is_acquired_without_flock(directory_without_flock, host):
    def lock_and_die():
        with directory_without_flock.lock():
            os.kill(os.getpid(), signal.SIGKILL)

    process = multiprocessing.get_context("fork").Process(target=lock_and_die)
    process.start()
    process.join()
    path = directory_without_flock / LOCK_FILE
    assert socket.gethostname() in path.read_text()
    if host == "another":
        path.write_text(path.read_text().replace(f"={socket.gethostname()}\n", "=another-host\n"))
    with directory_without_flock.lock():
        assert f"={os.getpid()}\n" in path.read_text()


def test_lock_excludes_another_writer_and_keeps_a_foreign_file_without_flock(directory_without_flock):
    def acquire_lock():
        with directory_without_flock.lock():
            pass

    with directory_without_flock.lock(), ThreadPoolExecutor() as pool:
        assert "another process is writing" in str(pool.submit(acquire_lock).exception())
    (directory_without_flock / LOCK_FILE).write_text("mine")
    with pytest.raises(InputError, match="was not written by dalideg"):
        acquire_lock()


def test_concurrent_readers_download_a_named_dataset_once(tmp_path, monkeypatch):
    downloads, barrier = [], threading.Barrier(3)

    def download_slowly(url, root, staging_directory, md5):
        downloads.append(url)
        time.sleep(0.2)
        save_class_directories(staging_directory / "tiny-imagenet-200", *generate_color_classes(6))

    def count_samples(_):
        barrier.wait()
        return len(open_data("tiny-imagenet", tmp_path).split())

    monkeypatch.setattr("torchvision.datasets.utils.download_and_extract_archive", download_slowly)
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(count_samples, range(3))) == [6] * 3 and len(downloads) == 1


def test_sighup_stays_ignored_under_nohup():
    previous_handler = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        with signals.defer_termination() as received:
            for signal_number in (signal.SIGHUP, signal.SIGUSR1):
                signal.raise_signal(signal_number)
    finally:
        signal.signal(signal.SIGHUP, previous_handler)
    assert received == [signal.SIGUSR1]
