"""Handle termination signals immediately, or defer them until state can be saved."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

# Schedulers such as Slurm send SIGUSR1 before a time limit, and torchrun forwards SIGHUP.
TERMINATION_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGHUP)


class Terminated(BaseException):
    """The process received one of TERMINATION_SIGNALS."""

    def __init__(self, signal_number: int, message: str = "stopped") -> None:
        super().__init__(message)
        self.exit_status = 128 + signal_number


@contextmanager
def _install_handler(handler: Callable[[int, object], None]) -> Iterator[None]:
    signal_numbers = (
        list(TERMINATION_SIGNALS) if threading.current_thread() is threading.main_thread() else []
    )
    if signal_numbers and signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:  # as under nohup
        signal_numbers.remove(signal.SIGHUP)
    previous_handlers = {
        signal_number: signal.signal(signal_number, handler) for signal_number in signal_numbers
    }
    try:
        yield
    finally:
        for signal_number, previous in previous_handlers.items():
            signal.signal(signal_number, previous)


@contextmanager
def raise_on_termination() -> Iterator[None]:
    """Raise Terminated on any of the signals. Without a handler, PID 1 in a container ignores SIGTERM."""

    def raise_terminated(signal_number: int, _: object) -> None:
        raise Terminated(signal_number)

    with _install_handler(raise_terminated):
        yield


@contextmanager
def defer_termination() -> Iterator[list[int]]:
    """Yield a list that collects the signals received. A second SIGINT raises Terminated immediately."""
    received: list[int] = []

    def record_signal(signal_number: int, _: object) -> None:
        if signal_number == signal.SIGINT and signal_number in received:
            raise Terminated(signal_number)
        received.append(signal_number)

    with _install_handler(record_signal):
        yield received
