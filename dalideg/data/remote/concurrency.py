"""Overlap the latency of requests on threads, of which there may be many more than CPUs."""

import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from functools import cache
from queue import SimpleQueue
from typing import Any, Literal

from dalideg.data.buffer_sizes import CONCURRENT_REMOTE_TASKS

# A task may wait only for tasks of a later kind, so that no pool deadlocks.
TaskKind = Literal["file", "request", "part"]
_TaskQueue = SimpleQueue[tuple[Future[Any], Callable[[Any], Any], Any]]

_MAX_PENDING_TASKS = 1024


def _run_task(future: Future[Any], function: Callable[[Any], Any], item: Any) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(function(item))
        except BaseException as error:
            future.set_exception(error)


@cache
def _get_task_queue(kind: TaskKind, process_id: int) -> _TaskQueue:
    """Start daemon threads. A ThreadPoolExecutor would delay the exit until its retries time out."""
    tasks: _TaskQueue = SimpleQueue()

    def run_tasks() -> None:
        while True:
            _run_task(*tasks.get())

    for _ in range(CONCURRENT_REMOTE_TASKS[kind]):
        threading.Thread(target=run_tasks, name=f"dalideg-{kind}", daemon=True).start()
    return tasks


def map_concurrently[T, Result](
    function: Callable[[T], Result], items: Iterable[T], kind: TaskKind = "request"
) -> Iterator[Result]:
    """Yield `function(item)` for each item, in order. After a failure, the remaining calls are skipped."""
    items = list(items)
    if len(items) < 2:
        yield from map(function, items)
        return
    tasks = _get_task_queue(kind, os.getpid())
    futures: deque[Future[Result]] = deque()
    try:
        for item in items:
            futures.append(Future())
            tasks.put((futures[-1], function, item))
            if len(futures) == _MAX_PENDING_TASKS:
                yield futures.popleft().result()
        while futures:
            yield futures.popleft().result()
    finally:
        for future in futures:
            future.cancel()
