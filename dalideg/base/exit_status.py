"""Convert input errors and signals into a one-line message and an exit status."""

import os
import re
import sys
from collections.abc import Callable

from dalideg.base import signals
from dalideg.base.errors import CheckFailed, InputError, StorageError

OUT_OF_MEMORY_MESSAGE = (
    "out of memory; lower --batch_size, or train with --accumulate 2 to split each batch in two"
)
# torch on a CPU, DALI and CUDA's libraries raise a plain RuntimeError, so only the message identifies it.
_OUT_OF_MEMORY_PATTERN = re.compile(
    r"out of memory|OutOfMemory|can't allocate|bad_alloc|ALLOC_FAILED", re.IGNORECASE
)


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, MemoryError) or bool(_OUT_OF_MEMORY_PATTERN.search(repr(error)))


def _report_error(message: str) -> int:
    """Print `message` on one line to stderr, and return exit status 2."""
    sys.stderr.write(f"error: {' '.join(message.split())}\n")  # one write, because ranks share stderr
    return 2


def run_with_exit_status(function: Callable[[], object]) -> int:
    """Call `function`, and return the process exit status. Unexpected exceptions propagate."""
    try:
        with signals.raise_on_termination():
            function()
    except BrokenPipeError:  # the reader closed the pipe, as `head` does
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except CheckFailed:
        return 1
    except (InputError, StorageError, OSError) as error:
        return _report_error(str(error))
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        return _report_error(OUT_OF_MEMORY_MESSAGE)
    except signals.Terminated as stop:
        print(stop, file=sys.stderr)
        return stop.exit_status
    return 0
