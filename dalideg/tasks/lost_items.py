"""Record the objects or classes that a model finds in a clean image and loses under degradation."""

from collections.abc import Callable

import numpy as np
import pandas as pd

from dalideg.base.files import encode_dataframe_csv, encode_json
from dalideg.evaluation.partial import Scores
from dalideg.evaluation.scoring import Scorer
from dalideg.runs.corruption_performance import iterate_performance_tables
from dalideg.runs.examples import write_failures
from dalideg.runs.output_directory import OutputDirectory
from dalideg.runs.sweeps import CORRUPTION_SUMMARY_FILE, CORRUPTIONS_FILE, EXAMPLE_IMAGES_FILE, Sweep
from dalideg.tasks.classify.failures import Renderer, save_example_images

# The rows of `Scores.details`: the lost item with the highest clean score. Its label is -1 if none is lost.
LOST_LABEL, CLEAN_SCORE = range(2)


def _find_failures(
    scorer: Scorer, ids: np.ndarray, details: np.ndarray, get_name: Callable[[int], str]
) -> pd.DataFrame:
    """Return each image's mildest loss per degradation. `details` is (steps, 2, images)."""
    steps = scorer.plan.steps
    split = scorer.samples.split
    tables = []
    for name in scorer.plan.scales:
        step_indices = np.array(
            [0, *(index for index, step in enumerate(steps) if step.name == name and len(step.levels) == 1)]
        )
        is_lost = details[step_indices, LOST_LABEL] >= 0
        image_indices = np.flatnonzero(is_lost.any(0))
        first_steps = step_indices[is_lost[:, image_indices].argmax(0)]
        rows = split.rows[ids[image_indices]].tolist()
        columns = {
            "path": [split.source.key(row) if split.source.array is None else "" for row in rows],
            "id": ids[image_indices],
            "degradation": name,
            "level": np.array([steps[index].levels[0] for index in first_steps], float),
            "lost_class": [get_name(int(label)) for label in details[first_steps, LOST_LABEL, image_indices]],
            "clean_score": details[first_steps, CLEAN_SCORE, image_indices],
        }
        tables.append(pd.DataFrame(columns).astype({"path": str, "lost_class": str}))
    return pd.concat(tables)


def save_lost_items(
    scorer: Scorer,
    model_index: int,
    directory: OutputDirectory,
    sweep: Sweep,
    scores: Scores,
    get_name: Callable[[int], str],
    render: Renderer | None,
) -> None:
    """Write failures.csv, the mPC tables, and with `render` the example images."""
    write_failures(
        directory, sweep, _find_failures(scorer, scores.ids, scores.details[model_index], get_name)
    )
    if render:
        save_example_images(directory, sweep, scorer.plan, int(scores.ids[len(scores.ids) // 2]), render)
    else:
        directory.remove(EXAMPLE_IMAGES_FILE)
    if tables := list(iterate_performance_tables(sweep)):
        rows = pd.concat([table.scores.assign(profile=table.summary["profile"]) for table in tables])
        directory.write(CORRUPTIONS_FILE, encode_dataframe_csv(rows))
        summary = tables[0].summary | {"other_profiles": [table.summary for table in tables[1:]]}
        directory.write(CORRUPTION_SUMMARY_FILE, encode_json(summary))
