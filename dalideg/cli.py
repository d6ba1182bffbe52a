"""The command-line entry point: parse flags and YAML into settings, and run a command."""

import argparse
import io
import os
import sys
from collections.abc import Callable, Sequence
from importlib import import_module
from typing import Any, NamedTuple

from dalideg import __version__
from dalideg.base.data_options import merge_data_options
from dalideg.base.errors import check_name
from dalideg.base.exit_status import run_with_exit_status
from dalideg.base.flags import parse_flags
from dalideg.base.outputs import check_writable, get_runs_directory
from dalideg.base.recipes import merge_configs
from dalideg.base.settings import flatten_settings, unflatten_settings
from dalideg.commands.bench.flags import BenchSettings
from dalideg.commands.check.flags import CheckSettings
from dalideg.commands.demo.flags import DemoSettings
from dalideg.commands.doctor.flags import DoctorSettings
from dalideg.commands.eval.flags import EvalSettings
from dalideg.commands.export.flags import ExportSettings
from dalideg.commands.harden.flags import HardenSettings, parse_harden
from dalideg.commands.pack.flags import PackSettings
from dalideg.commands.predict.flags import PredictSettings
from dalideg.commands.preview.flags import PreviewSettings
from dalideg.commands.profile.flags import ProfileSettings
from dalideg.commands.report.flags import ReportSettings
from dalideg.commands.restore.flags import RestoreSettings
from dalideg.commands.study.flags import StudySettings, parse_study
from dalideg.commands.train.flags import parse_train
from dalideg.runs.settings import TrainSettings


class Command(NamedTuple):
    """A subcommand. It is implemented by `run` in commands/NAME/command.py, which is imported lazily."""

    settings: type
    parse: Callable[[Sequence[str]], Any] | None = None  # replaces the default flag parser
    output_flags: tuple[str, ...] = ("out",)  # the first of these that is set is the output path
    has_default_output: bool = True  # whether it writes to the runs directory when none is set


COMMANDS = {
    "demo": Command(DemoSettings),
    "train": Command(TrainSettings, parse_train),
    "harden": Command(HardenSettings, parse_harden),
    "profile": Command(ProfileSettings),
    "eval": Command(EvalSettings, output_flags=("out", "run")),
    "report": Command(ReportSettings),
    "check": Command(CheckSettings, output_flags=("json",), has_default_output=False),
    "study": Command(StudySettings, parse_study),
    "predict": Command(PredictSettings, has_default_output=False),
    "restore": Command(RestoreSettings),
    "export": Command(ExportSettings),
    "pack": Command(PackSettings),
    "preview": Command(PreviewSettings),
    "bench": Command(BenchSettings),
    "doctor": Command(DoctorSettings, has_default_output=False),
}


def _build_root_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "dalideg", description="Train and test image models under JPEG, blur and noise."
    )
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(metavar="COMMAND")
    for name, command in COMMANDS.items():
        commands.add_parser(name, help=(command.settings.__doc__ or "").splitlines()[0])
    return parser


def parse_command(name: str, arguments: Sequence[str]) -> Any:
    """Parse `arguments` into the settings of the command `name`."""
    check_name("command", name, COMMANDS)
    command = COMMANDS[name]
    if command.parse:
        return command.parse(arguments)
    flat = merge_configs(*parse_flags(name, command.settings, arguments))
    return unflatten_settings(
        command.settings,
        merge_data_options(flat) if hasattr(command.settings, "data") or "data" in flat else flat,
    )


def _check_output_path(command: Command, settings: Any) -> None:
    """Refuse an unwritable output path before any data or model is loaded. Only rank 0 writes."""
    values = flatten_settings(settings)
    paths = [values[flag] for flag in command.output_flags if values.get(flag)]
    if (paths or command.has_default_output) and os.environ.get("RANK", "0") == "0":
        check_writable(paths[0] if paths else get_runs_directory())


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command in `arguments` (default: sys.argv), and return its exit status."""
    name, *command_arguments = (sys.argv[1:] if arguments is None else arguments) or ["--help"]
    if name in ("-h", "--help", "--version"):
        _build_root_parser().parse_args([name])
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a file name need not be UTF-8

    def run_command() -> None:
        settings = parse_command(name, command_arguments)
        _check_output_path(COMMANDS[name], settings)
        import_module(f"dalideg.commands.{name}.command").run(settings)

    return run_with_exit_status(run_command)
