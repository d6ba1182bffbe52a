"""A user's TorchMetrics metric or collection, with a copy of it for each step of a sweep."""

import copy
import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from dalideg.base.errors import InputError


class StepMetrics:
    def __init__(self, metric: Any, step_count: int, device: torch.device) -> None:
        if not all(callable(getattr(metric, name, None)) for name in ("update", "compute", "reset")):
            raise InputError(
                f"metric must be a TorchMetrics metric or collection; got {type(metric).__name__}"
            )
        template = copy.deepcopy(metric).to(device)
        template.reset()
        for module in template.modules():  # a sweep runs in one process, even inside a user's distributed job
            if hasattr(module, "sync_on_compute"):
                module.sync_on_compute = module._to_sync = module.dist_sync_on_step = False
        self._step_metrics = [copy.deepcopy(template) for _ in range(step_count)]
        self._name = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", type(metric).__name__).lower()
        first_metric = (
            next(iter(metric.values())) if hasattr(metric, "values") and callable(metric.values) else metric
        )
        self.lower_is_better = getattr(first_metric, "higher_is_better", None) is False
        self.description = repr(metric) + repr(
            {
                key: value
                for key, value in vars(first_metric).items()
                if isinstance(value, str | int | float) and key[0] != "_"
            }
        )

    def update(self, step: int, outputs: Any, targets: Any) -> None:
        with torch.autocast("cuda", enabled=False), torch.autocast("cpu", enabled=False):
            self._step_metrics[step].update(*([outputs] if targets is None else [outputs, targets]))

    def compute_columns(self) -> dict[str, np.ndarray]:
        """Return each score's value at every step. A vector gets a column for each of its entries."""
        rows = [self._flatten_result(metric.compute()) for metric in self._step_metrics]
        if not rows[0]:
            raise InputError("metric.compute() returned no numeric value")
        names = dict.fromkeys(name for row in rows for name in row)
        return {name: np.array([row.get(name, np.nan) for row in rows]) for name in names}

    def _flatten_result(self, result: Any) -> dict[str, float]:
        """Name a per-class entry by its class, since mAP lists only the classes that occur at this step."""
        scores = result if isinstance(result, Mapping) else {self._name: result}
        class_keys = [name for name in scores if name.rpartition("_")[2] == "classes"]
        classes = torch.as_tensor(scores[class_keys[0]]).ravel().tolist() if class_keys else []
        row: dict[str, float] = {}
        for name, value in scores.items():
            if name in class_keys or not isinstance(value, torch.Tensor | float | int):
                continue
            values = torch.as_tensor(value).double().ravel().tolist()
            if "per_class" in name and classes:
                if values != [-1]:  # TorchMetrics' sentinel for "not computed"
                    row |= {f"{name}_{label}": score for label, score in zip(classes, values, strict=True)}
            elif len(values) == 1:
                row[name] = values[0]
            else:
                row |= {f"{name}_{index}": score for index, score in enumerate(values)}
        return row
