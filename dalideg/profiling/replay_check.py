"""Compare the replay of a profile with the production images, and score a model on it."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from dalideg.degradations.replay import SIZE_COLUMNS, STEP_NAMES
from dalideg.loading.cache import ImageCache
from dalideg.profiling.accuracy import Estimate, compute_confidences, estimate_accuracy, estimate_cost
from dalideg.profiling.observations import Observations, Observer
from dalideg.profiling.similarity import Separability, measure_separability, project_onto_components

MIN_AFFECTED_FRACTION = 0.02  # a degradation in fewer of the images gets no cost
SIZE = "size"
_MAX_LOGIT_RANGE = 30  # the logarithm of a zero probability would dominate the principal components


@dataclass(frozen=True)
class ModelResults:
    reference_count: int
    clean_accuracy: float
    replay_accuracy: float
    production_confidence: float
    expected_accuracy: Estimate
    costs: dict[str, Estimate]  # by degradation, the largest first
    outputs: Separability | None


@dataclass(frozen=True)
class ReplayCheck:
    appearance: Separability | None
    model: ModelResults | None
    production_examples: np.ndarray
    replay_examples: np.ndarray

    @property
    def tests(self) -> list[Separability]:
        return [test for test in (self.appearance, self.model.outputs if self.model else None) if test]

    @property
    def is_different(self) -> bool:
        return any(test.is_different for test in self.tests)


def _build_ablations(levels: pd.DataFrame, model_side: int) -> dict[str, pd.DataFrame | None]:
    """Return the replay without each frequent degradation, and with only the sizes if many are small."""
    ablations: dict[str, pd.DataFrame | None] = {
        name: levels.assign(**{name: np.nan})
        for name in STEP_NAMES
        if levels[name].notna().mean() >= MIN_AFFECTED_FRACTION
    }
    if (levels[list(SIZE_COLUMNS)].min(axis=1) < model_side).mean() >= MIN_AFFECTED_FRACTION:
        ablations[SIZE] = levels.assign(**dict.fromkeys(STEP_NAMES, np.nan))
    return ablations


def _mark_production(replay: Observations, production: Observations) -> np.ndarray:
    return np.repeat([False, True], [len(replay.ids), len(production.ids)])


def compare_appearance(replay: Observations, production: Observations) -> Separability | None:
    """Test whether the images' low-level statistics differ, as under an unmodeled degradation."""
    features = np.concatenate([replay.appearance, production.appearance]).astype(float)
    return measure_separability(features, _mark_production(replay, production))


def compare_outputs(replay: Observations, production: Observations) -> Separability | None:
    """Test whether the model's outputs differ, as they do for other content."""
    logits = np.concatenate([replay.logits, production.logits]).astype(float)
    logits = np.maximum(logits - logits.max(axis=1, keepdims=True), -_MAX_LOGIT_RANGE)
    return measure_separability(project_onto_components(logits), _mark_production(replay, production))


def _score_model(
    conditions: dict[str, Observations], labels: np.ndarray, production: Observations, production_count: int
) -> ModelResults:
    is_correct = {name: seen.logits.argmax(axis=1) == labels[seen.ids] for name, seen in conditions.items()}
    costs = {
        name: estimate_cost(is_correct[name], is_correct["replay"])
        for name in STEP_NAMES
        if name in conditions
    }
    if SIZE in conditions:
        costs[SIZE] = estimate_cost(is_correct["clean"], is_correct[SIZE])
    replay = conditions["replay"]
    confidences = compute_confidences(production.logits)
    return ModelResults(
        len(replay.ids),
        float(is_correct["clean"].mean()),
        float(is_correct["replay"].mean()),
        float(confidences.mean()),
        estimate_accuracy(
            is_correct["replay"], compute_confidences(replay.logits), confidences, production_count
        ),
        dict(sorted(costs.items(), key=lambda item: -item[1].value)),
        compare_outputs(replay, production),
    )


def check_replay(
    observer: Observer,
    levels: pd.DataFrame,
    production: ImageCache,
    reference: ImageCache,
    reference_ids: np.ndarray,
    limit: int,
) -> ReplayCheck:
    """Replay `levels` on the samples `reference_ids`, and compare with up to `limit` production images."""
    production_ids = np.random.default_rng(observer.seed).permutation(levels.index.to_numpy())[:limit]
    (seen,) = observer.observe(production, production_ids, {"": None}, "Reading production images").values()
    tables: dict[str, pd.DataFrame | None] = {"replay": levels}
    if observer.classifier:
        tables |= {"clean": None} | _build_ablations(levels, min(observer.crop_config.size))
    shuffled_ids = np.random.default_rng(observer.seed).permutation(reference_ids)  # for varied examples
    conditions = observer.observe(reference, shuffled_ids, tables, "Replaying the levels")
    model = None
    if observer.classifier and observer.classifier.output_indices is not None:
        labels = observer.classifier.output_indices[reference.split.labels]
        model = _score_model(conditions, labels, seen, len(levels))
    replay = conditions["replay"]
    return ReplayCheck(compare_appearance(replay, seen), model, seen.examples, replay.examples)
