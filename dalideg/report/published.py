"""The published results of Endo (2024), Tables 2 to 8, for runs that follow the paper's recipe."""

import csv
from functools import cache
from pathlib import Path
from typing import Any

from dalideg.base.flags import parse_flags
from dalideg.degradations.methods import Method
from dalideg.report.series import EvaluatedRun
from dalideg.runs.settings import TrainSettings
from dalideg.tasks import build_train_settings

# The built-in recipe for each data set and network of the paper
RECIPES = {
    ("cifar10", "vgg16"): "vgg16",
    ("cifar10", "resnet50"): "resnet50",
    ("cifar10", "pyramidnet110-270"): "pyramidnet110-270",
    ("cifar100", "pyramidnet110-270"): "pyramidnet-cifar100",
    ("tiny-imagenet", "resnet56"): "resnet56",
}
_IMAGE_SIZES = {"cifar10": 32, "cifar100": 32, "tiny-imagenet": 64}
_TEST_IMAGE_COUNT = 10_000


@cache
def _read_published_results() -> dict[tuple[Any, ...], tuple[str, list[list[float]]]]:
    with open(Path(__file__).with_name("endo2024.csv"), newline="") as file:
        _, *rows = csv.reader(file)
    return {
        (
            data,
            model,
            name,
            Method(
                float(fraction) if fraction else None,
                clean_box,
                degraded_box,
                float(box_probability),
            ),
        ): (
            table,
            [list(map(float, cell.split())) for cell in cells],
        )
        for data, model, name, fraction, clean_box, degraded_box, box_probability, table, *cells in rows
    }


def find_published_results(run: EvaluatedRun, degradation: str) -> tuple[str, list[list[float]]] | None:
    """Return the table number and [mean] or [mean, std] per column, or None for another recipe."""
    settings = run.training
    metadata = run.sweep.metadata
    if settings is None or (settings.data.name, settings.model.name) not in RECIPES:
        return None
    data = settings.data.name
    recipes = parse_flags(
        "train", TrainSettings, ["--config", data, "--config", RECIPES[data, settings.model.name]]
    )
    free_settings = {
        "method": settings.degradation.method,
        "seed": settings.run.seed,
        "precision": settings.run.precision,
    }
    paper_settings = build_train_settings(
        *recipes, free_settings, settings.degradation.method_overrides, {"degradation": degradation}
    )
    is_full_test_split = metadata.data["images"] == _TEST_IMAGE_COUNT and metadata.data["split"] in (
        "test",
        "val",
    )
    is_standard_evaluation = metadata.preprocessing["input_size"][1] == _IMAGE_SIZES[data] and not (
        metadata.restrict_classes or metadata.class_map
    )
    if (
        settings.get_experiment_settings() != paper_settings.get_experiment_settings()
        or metadata.data_name != data
        or not (is_full_test_split and is_standard_evaluation)
    ):
        return None
    return _read_published_results().get(
        (data, settings.model.name, degradation, settings.get_experiment_settings()["method"])
    )
