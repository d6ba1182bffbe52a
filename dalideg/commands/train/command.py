"""`dalideg train`."""

from dalideg.runs.settings import TrainSettings
from dalideg.tasks.train import run_training


def run(settings: TrainSettings) -> None:
    run_training(settings)
