"""`dalideg demo`: train, evaluate and report on generated digits."""

from pathlib import Path

from dalideg.base.outputs import find_unused_run_directory
from dalideg.base.settings import unflatten_settings
from dalideg.commands.demo.flags import DemoSettings
from dalideg.commands.eval.command import run as evaluate
from dalideg.commands.eval.flags import EvalSettings
from dalideg.report.page import write_report
from dalideg.runs.output_directory import OutputDirectory
from dalideg.runs.run_directory import check_no_existing_run
from dalideg.tasks import build_train_settings
from dalideg.tasks.train import run_training

RECIPE = {"data": "digits", "degradation": "salt-pepper", "model": "tiny-cnn", "batch_size": 64}


def run(settings: DemoSettings) -> None:
    output_directory = Path(settings.out).expanduser() if settings.out else find_unused_run_directory("demo")
    directories = {method: str(output_directory / method) for method in ("clean", "erase-cutblur")}
    for directory in directories.values():
        check_no_existing_run(OutputDirectory(directory))
    for method, directory in directories.items():
        run_training(
            build_train_settings(
                RECIPE,
                {"method": method, "epochs": settings.epochs, "device": settings.device, "out": directory},
            )
        )
        evaluate(
            unflatten_settings(EvalSettings, {"run": directory, "device": settings.device, "report": False})
        )
    write_report(list(directories.values()), output_directory)
