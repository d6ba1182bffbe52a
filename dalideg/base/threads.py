"""Run work on a thread pool, and prefetch an iterator on a background thread."""

import os
import queue
import threading
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from typing import Any

import joblib
import torch

from dalideg.base.errors import InputError

_other_ranks_idle = threading.Event()


@cache
def get_cpu_count() -> int:
    """Return the number of CPUs that the affinity mask and the cgroup quota allow."""
    return joblib.cpu_count()


def get_thread_count() -> int:
    """Return torch's thread count (1 in a DataLoader worker), limited to the available CPUs.

    torchrun also sets that count to 1 by default. In that case the CPUs are divided among the local ranks.
    """
    local_world_size = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    if local_world_size > 1 and torch.get_num_threads() == 1 and torch.utils.data.get_worker_info() is None:
        return get_cpu_count() if _other_ranks_idle.is_set() else max(get_cpu_count() // local_world_size, 1)
    return min(torch.get_num_threads(), get_cpu_count())


@contextmanager
def use_all_cores() -> Iterator[None]:
    """Let this rank use every CPU while the other local ranks are blocked waiting for it."""
    _other_ranks_idle.set()
    try:
        yield
    finally:
        _other_ranks_idle.clear()


@cache
def _get_pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(os.cpu_count(), "dalideg")


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_get_pool.cache_clear)  # a child has none of the pool's threads


def parallel_map[T](function: Callable[[int], T], count: int) -> list[T]:
    """Return `[function(i) for i in range(count)]`, computed by the pool and the calling thread."""
    threads = min(count, get_thread_count()) if count > 1 else 1
    if threads < 2:
        return [function(index) for index in range(count)]
    results: list[Any] = [None] * count
    indices = iter(range(count))

    def run_worker() -> None:
        for index in indices:
            results[index] = function(index)

    futures = [_get_pool().submit(run_worker) for _ in range(threads - 1)]
    try:
        run_worker()
    finally:
        for future in futures:
            if not future.cancel():
                future.result()
    return results


def parallel_for(function: Callable[[slice], object], length: int, slice_count: int) -> None:
    """Call `function` in parallel on up to `slice_count` even, non-empty slices of `range(length)`."""
    count = min(max(slice_count, 1), length)
    parallel_map(lambda index: function(slice(length * index // count, length * (index + 1) // count)), count)


def prefetch[T](items: Generator[T, None, None], depth: int = 1) -> Generator[T, None, None]:
    """Produce up to `depth` items in advance on a thread. Closing the result closes `items` too."""
    ready: queue.SimpleQueue[tuple[Any, BaseException | None]] = queue.SimpleQueue()
    free_slots = threading.Semaphore(depth)
    stop = threading.Event()
    owner_pid = os.getpid()

    def run_producer() -> None:
        try:
            # Polling the main thread keeps an abandoned iterator from blocking interpreter exit.
            while not stop.is_set() and threading.main_thread().is_alive():
                if free_slots.acquire(timeout=0.2) and not stop.is_set():
                    ready.put((next(items), None))
            ready.put((None, RuntimeError("the loader was stopped, because Python is exiting")))
        except BaseException as error:
            ready.put((None, error))
        finally:
            items.close()

    thread = threading.Thread(target=run_producer, name="dalideg-prefetch")
    thread.start()
    try:
        while True:
            if os.getpid() != owner_pid:
                raise InputError("an iterator started before a fork cannot continue; create a new iterator")
            item, error = ready.get()
            if isinstance(error, StopIteration):
                return
            if error is not None:
                raise error
            free_slots.release()
            yield item
    finally:
        if os.getpid() == owner_pid:
            stop.set()
            free_slots.release()
            if thread is not threading.current_thread():
                thread.join()
