"""The flags of `dalideg train`."""

from collections.abc import Sequence

from dalideg.base.flags import parse_flags
from dalideg.runs.settings import TrainSettings


def parse_train(arguments: Sequence[str]) -> TrainSettings:
    layers = parse_flags("train", TrainSettings, arguments)
    from dalideg.tasks import load_train_settings  # it imports torch, which --help must not need

    return load_train_settings(*layers)
