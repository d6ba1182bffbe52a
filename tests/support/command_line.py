"""Run the command line in the test's process."""

import math
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

from dalideg import cli
from dalideg.base.settings import flatten_settings

SUPPORT_DIRECTORY = Path(__file__).parent
FAST_TRAINING_FLAGS = ["--model", "tiny-cnn", "--epochs", "3", "--batch_size", "16"]


def main(*arguments):
    return cli.main(list(map(str, arguments)))


def parse_settings(command, *arguments):
    """Return the command's settings as a flat namespace."""
    return SimpleNamespace(**flatten_settings(cli.parse_command(command, list(map(str, arguments)))))


def run_expecting_error(capsys, *arguments):
    """Run a command that must exit with status 2, and return its one line of stderr."""
    capsys.readouterr()
    # On a slow machine, a progress line would precede the error.
    with mock.patch.multiple(
        "dalideg.base.progress", FIRST_LOG_DELAY_SECONDS=math.inf, LOG_INTERVAL_SECONDS=math.inf
    ):
        assert main(*arguments) == 2
    (line,) = capsys.readouterr().err.splitlines()
    return line
