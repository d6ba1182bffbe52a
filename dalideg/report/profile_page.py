"""The page of `dalideg profile`: its conclusions, the distributions of the levels, and example images."""

import base64
from contextlib import closing
from typing import Any

import numpy as np
import pandas as pd
import torch
from matplotlib.figure import Figure

from dalideg.base.files import encode_figure
from dalideg.degradations.registry import DEGRADATIONS
from dalideg.degradations.replay import SIZE_COLUMNS, STEP_NAMES
from dalideg.evaluation.plots import remove_directories, replace_unprintable, style_axes
from dalideg.loading.cache import ImageCache
from dalideg.profiling.accuracy import Estimate
from dalideg.profiling.replay_check import ModelResults, ReplayCheck
from dalideg.profiling.similarity import MAX_AUC, MIN_SAMPLE_COUNT
from dalideg.report.gallery import encode_data_uri
from dalideg.report.markup import Answer, render_template
from dalideg.runs.examples import encode_example_image

WORST_IMAGE_COUNT = 6  # of each degradation


def _format_points(estimate: Estimate) -> str:
    return f"{100 * estimate.value:z.1f} points ({100 * estimate.low:z.1f} to {100 * estimate.high:z.1f})"


def _describe_levels(levels: pd.DataFrame) -> Answer:
    fractions, ranges = [], []
    for name in STEP_NAMES:
        present = levels[name].dropna()
        fractions.append(f"{name} in {len(present) / len(levels):.0%}")
        if len(present):
            low, median, high = present.quantile([0.05, 0.5, 0.95], "nearest").round(1)
            ranges.append(f"{name} {DEGRADATIONS[name].unit} {median:g} ({low:g} to {high:g})")
    short_side = levels[list(SIZE_COLUMNS)].min(axis=1).median()
    reason = f"Median, and 5th to 95th percentile, where present: {'; '.join(ranges)}. " * bool(ranges)
    return Answer(
        "Degradations", ", ".join(fractions), f"{reason}The median shorter side is {short_side:.0f} px."
    )


def _describe_similarity(check: ReplayCheck) -> Answer:
    question = "The replay"
    if check.appearance is None:
        return Answer(question, "Not checked", f"The check needs {MIN_SAMPLE_COUNT} images of each set.")
    reason = f"A classifier separates the two with an AUC of {check.appearance.auc:.2f} by pixel statistics"
    if check.model and check.model.outputs:
        reason += f", and {check.model.outputs.auc:.2f} by the model's outputs"
    reason += "; 0.5 means that they look alike."
    if not check.is_different and max(test.auc for test in check.tests) > MAX_AUC:
        return Answer(question, "May differ; these images are too few to tell", reason, is_warning=True)
    if not check.is_different:
        return Answer(question, "No clear difference from the production images", reason)
    cause = " They have other content than the reference, or a degradation besides blur, noise and JPEG."
    return Answer(question, "Does not look like the production images", reason + cause, is_warning=True)


def _describe_accuracy(model: ModelResults, is_void: bool) -> Answer:
    expected = model.expected_accuracy
    estimate = f"{expected.value:.1%} (95% interval {expected.low:.1%} to {expected.high:.1%})"
    reason = (
        f"The {model.reference_count:,} reference images score {model.clean_accuracy:.1%} clean and "
        f"{model.replay_accuracy:.1%} under the replay."
    )
    if is_void:
        return Answer("Expected accuracy", "Unknown, since the replay differs", reason, is_warning=True)
    reason += " The estimate adjusts that for the model's confidence on the production images."
    return Answer("Expected accuracy", estimate, reason)


def _describe_costs(model: ModelResults) -> Answer:
    question = "Costs most in the replay"
    costs = "; ".join(f"{name} {_format_points(cost)}" for name, cost in model.costs.items())
    reason = f"The accuracy gained by removing each, with its 95% interval: {costs}."
    significant = [name for name, cost in model.costs.items() if cost.low > 0]
    if not significant:
        return Answer(question, "Nothing measurable", reason if costs else "The images are not degraded.")
    largest = model.costs[significant[0]]
    tied = [name for name in significant if model.costs[name].value >= largest.low]
    return Answer(question, " or ".join(tied), reason)


def describe_profile(levels: pd.DataFrame, check: ReplayCheck) -> list[Answer]:
    """Return the conclusions that open the page, which the command also prints."""
    answers = [_describe_levels(levels), _describe_similarity(check)]
    if check.model:
        answers += [_describe_accuracy(check.model, check.is_different), _describe_costs(check.model)]
    return answers


def _plot_distribution(values: pd.Series, label: str, is_descending: bool) -> dict[str, str]:
    """Return the histogram of `values`, as a percentage of all images, with worse images to the right."""
    present = values.dropna()
    figure = Figure(figsize=(3.6, 2.4), layout="constrained")
    axes = figure.add_subplot()
    edges = np.linspace(0, 100 if label.startswith("jpeg") else 1.05 * present.max(), 26)
    axes.hist(
        present, edges.tolist(), weights=np.full(len(present), 100 / len(values)), edgecolor="white", lw=0.5
    )
    axes.set(xlabel=label, ylabel="% of images")
    axes.xaxis.set_inverted(is_descending)
    style_axes(axes)
    absent_note = f"{values.isna().mean():.0%} of the images have none." * bool(values.isna().any())
    svg = encode_figure("svg", figure, metadata={"Date": None})
    return {"caption": absent_note, "label": label, "svg": base64.b64encode(svg).decode()}


def _encode_image(pixels: Any) -> str:
    return encode_data_uri(encode_example_image(torch.as_tensor(pixels).cpu().numpy()))


def _build_worst_images(levels: pd.DataFrame, name: str, images: ImageCache) -> list[tuple[str, str, str]]:
    """Return the (caption, path, data URI) of the images that are worst in `name`, relative to their size."""
    short_sides = levels[list(SIZE_COLUMNS)].min(axis=1)
    severities = -levels[name] * short_sides if name == "jpeg" else levels[name] / short_sides
    ids = severities.dropna().nlargest(WORST_IMAGE_COUNT).index.to_numpy()
    examples = []
    with closing(images.iterate_decoded([ids])) as batches:
        for batch in batches:
            for (_, row), pixels in zip(levels.loc[batch.ids].iterrows(), batch.images, strict=True):
                caption = ", ".join(
                    f"{step}\xa0{round(row[step], 1):g}" for step in STEP_NAMES if pd.notna(row[step])
                )
                path = replace_unprintable(remove_directories(row["path"]))
                examples.append(
                    (f"{caption}; {row['width']}\xa0x\xa0{row['height']}", path, _encode_image(pixels))
                )
    return examples


def render_profile_page(
    levels: pd.DataFrame,
    check: ReplayCheck,
    covering_flags: str | None,
    images: ImageCache | None,
    model_name: str | None,
) -> str:
    """Return the page's HTML. It shows no image if `images`, the production images, is None."""
    names = [name for name in STEP_NAMES if levels[name].notna().any()]
    plots = [
        _plot_distribution(
            levels[name], f"{name} {DEGRADATIONS[name].unit}", DEGRADATIONS[name].is_descending
        )
        for name in names
    ]
    plots.append(_plot_distribution(levels[list(SIZE_COLUMNS)].min(axis=1), "shorter side (px)", True))
    examples = {"Production": check.production_examples, "Replay": check.replay_examples}
    return render_template(
        "profile.html",
        title=f"The degradation of {len(levels):,} production images",
        model=model_name and replace_unprintable(remove_directories(model_name)),
        answers=describe_profile(levels, check),
        covering_flags=covering_flags,
        plots=plots,
        examples={name: list(map(_encode_image, pixels)) for name, pixels in examples.items() if images},
        worst={name: _build_worst_images(levels, name, images) for name in names} if images else {},
    )
