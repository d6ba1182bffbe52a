"""Find images that are classified correctly when clean and incorrectly when degraded, and render examples."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pandas as pd

from dalideg.data.split import Split
from dalideg.evaluation.plan import SweepPlan, SweepStep
from dalideg.runs import examples
from dalideg.runs.output_directory import OutputDirectory
from dalideg.runs.sweeps import Sweep
from dalideg.tasks.classify.scores import CONFIDENCE, PREDICTION, TRUE_PROBABILITY

FAILURE_EXAMPLE_COUNT = 4  # per degradation
STRIP_LEVEL_COUNT = 5

Renderer = Callable[[int, Sequence[SweepStep]], list[np.ndarray]]  # (sample id, steps) -> images


def find_first_failures(plan: SweepPlan, name: str, is_correct: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the step and the image of each mildest failure under the degradation `name`."""
    step_indices = np.array(
        [index for index, step in enumerate(plan.steps) if step.name == name and len(step.levels) == 1], int
    )
    image_indices = np.flatnonzero(is_correct[0] & ~is_correct[step_indices].all(axis=0))
    if not len(step_indices):
        return step_indices, image_indices
    return step_indices[is_correct[step_indices][:, image_indices].argmin(axis=0)], image_indices


def find_failures(
    plan: SweepPlan,
    split: Split,
    ids: np.ndarray,
    is_correct: np.ndarray,
    details: np.ndarray,
    output_names: Sequence[str],
) -> pd.DataFrame:
    """Return each image's mildest failure per degradation.

    `is_correct` has shape (steps, images), and `details` has shape (steps, details, images).
    """
    tables = []
    class_names = np.array(output_names, object)
    for name in plan.scales:
        first_failing_steps, failing_indices = find_first_failures(plan, name, is_correct)
        columns = {
            "path": [
                split.source.key(row) if split.source.array is None else ""
                for row in split.rows[ids[failing_indices]].tolist()
            ],
            "id": ids[failing_indices],
            "degradation": name,
            "level": np.array([plan.steps[index].levels[0] for index in first_failing_steps], float),
            "true_class": class_names[details[0, PREDICTION, failing_indices].astype(int)],
            "true_probability": details[first_failing_steps, TRUE_PROBABILITY, failing_indices],
            "predicted_class": class_names[
                details[first_failing_steps, PREDICTION, failing_indices].astype(int)
            ],
            "predicted_probability": details[first_failing_steps, CONFIDENCE, failing_indices],
            "clean_probability": details[0, CONFIDENCE, failing_indices],
        }
        tables.append(pd.DataFrame(columns))
    return pd.concat(tables)


def save_example_images(
    directory: OutputDirectory, sweep: Sweep, plan: SweepPlan, sample_id: int, render: Renderer
) -> None:
    """Store, for each degradation, `sample_id` at several levels and the mildest failures."""
    failures = examples.read_failures(directory.path)
    images = {}
    for name in plan.scales:
        swept_steps = [
            step for step in plan.steps if step.name == name and len(step.levels) == 1 and step.chain
        ]
        if not swept_steps:
            continue
        clean_step = plan.steps[0]
        levels = sweep.curve.loc[sweep.curve["degradation"] == name, "level"].dropna().to_numpy()
        strip_levels = levels[
            np.unique(np.linspace(0, len(levels) - 1, STRIP_LEVEL_COUNT).round().astype(int))
        ].tolist()
        steps = [SweepStep(name, (level,), swept_steps[0].chain) for level in strip_levels]
        for level, image in zip([None, *strip_levels], render(sample_id, [clean_step, *steps]), strict=True):
            images[examples.ExampleKey(name, "strip", sample_id, level)] = image
        mildest_failures: Any = (
            []
            if failures is None
            else failures[failures["degradation"] == name]
            .head(FAILURE_EXAMPLE_COUNT)[["id", "level"]]
            .to_numpy()
        )
        for failure_id, level in mildest_failures:
            pair = render(
                int(failure_id), [clean_step, SweepStep(name, (float(level),), swept_steps[0].chain)]
            )
            images[examples.ExampleKey(name, "failure", int(failure_id), None)] = pair[0]
            images[examples.ExampleKey(name, "failure", int(failure_id), float(level))] = pair[1]
    examples.write_example_images(directory, images)
