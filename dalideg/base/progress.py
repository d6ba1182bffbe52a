"""Report progress as a bar on a terminal, and as periodic log lines elsewhere."""

import math
import os
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sized
from contextlib import ExitStack, contextmanager
from typing import Any

_BAR_DELAY_SECONDS = 0.5  # shorter tasks show no bar
FIRST_LOG_DELAY_SECONDS = 5.0
LOG_INTERVAL_SECONDS = 30.0
LONG_JOB_SECONDS = 3600


@contextmanager
def track_progress(
    title: str, total: int | None, unit: str = "img", advice: str = "", later: int = 0
) -> Iterator[Callable[..., None]]:
    """Yield a callback `advance(count, note="")` that reports progress to stderr on rank 0.

    `later` is the amount of work after `total`, which the time estimate includes. `advice` is printed once if
    the estimate exceeds LONG_JOB_SECONDS.
    """
    on_terminal = sys.stderr is not None and sys.stderr.isatty()
    start_time = time.monotonic()
    completed = 0
    next_report_time = start_time + (
        _BAR_DELAY_SECONDS if on_terminal else min(FIRST_LOG_DELAY_SECONDS, LOG_INTERVAL_SECONDS)
    )
    if os.environ.get("RANK", "0") != "0":
        next_report_time = math.inf
    bar: Any = None
    warmup = (start_time, 0)  # time and count at the first update; the estimate excludes compilation

    def advance(count: int = 1, note: str = "") -> None:
        nonlocal advice, bar, completed, next_report_time, warmup
        completed += count
        now = time.monotonic()
        if not warmup[1]:
            warmup = (now, completed)
        if now < next_report_time or (completed == warmup[1] and not on_terminal):
            return
        next_report_time = now + (0.1 if on_terminal else LOG_INTERVAL_SECONDS)
        rate = completed / (now - start_time)
        note = f"{rate:,.{0 if rate >= 10 else 2}f} {unit}/s {note}".strip()
        if (
            total
            and completed > warmup[1]
            and now - start_time >= min(FIRST_LOG_DELAY_SECONDS, LOG_INTERVAL_SECONDS)
        ):
            remaining_seconds = (total + later - completed) * (now - warmup[0]) / (completed - warmup[1])
            note += f", about {_format_duration(remaining_seconds)} left{' in all' if later else ''}" * (
                bool(later) or not on_terminal
            )
            if advice and remaining_seconds > LONG_JOB_SECONDS:
                print(
                    f"This will take about {_format_duration(remaining_seconds)}. {advice}.",
                    file=sys.stderr,
                    flush=True,
                )
                advice = ""
        if not on_terminal:
            print(
                f"{title}: {completed:,}{f' of {total:,}' if total else ''}, {note}",
                file=sys.stderr,
                flush=True,
            )
            return
        if bar is None:
            bar = stack.enter_context(_create_bar())
            bar.add_task(title, total=total, note="")
        bar.update(bar.task_ids[0], completed=completed, note=note)

    with ExitStack() as stack:
        yield advance


def _format_duration(seconds: float) -> str:
    if seconds < 90:
        return f"{max(seconds, 1):.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:.1f} hours"


def _create_bar() -> Any:
    from rich import progress as rich
    from rich.console import Console

    return rich.Progress(
        rich.TextColumn("{task.description}", markup=False),
        rich.BarColumn(),
        rich.MofNCompleteColumn(),
        rich.TextColumn("{task.fields[note]}", markup=False),
        rich.TimeRemainingColumn(),
        console=Console(stderr=True),
        transient=True,
    )


def iterate_with_progress[T](items: Iterable[T], title: str) -> Iterator[T]:
    """Yield `items`, and report progress in files."""
    with track_progress(title, len(items) if isinstance(items, Sized) else None, "files") as advance:
        for item in items:
            yield item
            advance()
