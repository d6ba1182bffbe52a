"""RAdam (Liu et al. 2020) on torch's fused Adam kernel, with no host synchronization."""

from collections.abc import Iterable
from typing import Any

import torch
from torch.optim.adam import adam

BETAS = (0.9, 0.999)
EPSILON = 1e-8
MIN_RECTIFIED_LENGTH = 5  # while the moving average is shorter, the variance is not used
_UNCORRECTED_STEP = 1e9  # at this step count, Adam's bias corrections equal 1


def _compute_step_sizes(step: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the multipliers of m / (sqrt(v) + eps) and of m at `step`. One of the two is zero."""
    step = step.double()
    first_correction, second_correction = (1 - torch.pow(beta, step) for beta in BETAS)
    max_length = 2 / (1 - BETAS[1]) - 1
    length = max_length - 2 * step * (1 - second_correction) / second_correction
    rectification = (length - 4) * (length - 2) / length * (max_length / (max_length - 4) / (max_length - 2))
    is_rectified = length > MIN_RECTIFIED_LENGTH
    adaptive = torch.where(is_rectified, rectification * second_correction, 0).sqrt()
    return (adaptive / first_correction).float(), (~is_rectified / first_correction).float()


class FusedRAdam(torch.optim.Optimizer):
    """The update and state of torch.optim.RAdam with decoupled weight decay, for a tensor `lr`.

    torch's capturable RAdam launches several kernels per parameter. This one computes its scalars once per
    cohort: the parameters that have had gradients in the same steps.
    """

    def __init__(self, params: Iterable[Any], lr: float, weight_decay: float) -> None:
        super().__init__(params, {"lr": lr, "weight_decay": weight_decay, "capturable": True})
        for group in self.param_groups:
            for parameter in group["params"]:
                self.state[parameter] = self._create_state(parameter)
        self._assign_cohorts()

    @staticmethod
    def _create_state(parameter: torch.Tensor) -> dict[str, torch.Tensor]:
        moments = {name: torch.zeros_like(parameter) for name in ("exp_avg", "exp_avg_sq")}
        return {"step": torch.zeros((), device=parameter.device), **moments}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        self._assign_cohorts()

    def _assign_cohorts(self) -> None:
        cohorts: dict[tuple[int, float], list[torch.Tensor]] = {}
        for group_index, group in enumerate(self.param_groups):
            for parameter in group["params"]:
                self.state[parameter] = self.state[parameter] or self._create_state(parameter)
                cohorts.setdefault((group_index, float(self.state[parameter]["step"])), []).append(parameter)
        self._cohorts = [(group_index, parameters) for (group_index, _), parameters in cohorts.items()]

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        self._cohorts = [
            (group_index, part)
            for group_index, parameters in self._cohorts
            for is_idle in (False, True)
            if (part := [parameter for parameter in parameters if (parameter.grad is None) == is_idle])
        ]
        for group_index, parameters in self._cohorts:
            if parameters[0].grad is not None:
                self._update_cohort(parameters, self.param_groups[group_index])

    def _update_cohort(self, parameters: list[Any], group: dict[str, Any]) -> None:
        steps, first_moments, second_moments = (
            [self.state[parameter][name] for parameter in parameters]
            for name in ("step", "exp_avg", "exp_avg_sq")
        )
        torch._foreach_add_(steps, 1)
        adaptive_size, momentum_size = _compute_step_sizes(steps[0])
        if group["weight_decay"]:
            torch._foreach_mul_(parameters, 1 - group["lr"] * group["weight_decay"])
        adam(
            parameters,
            [parameter.grad for parameter in parameters],
            first_moments,
            second_moments,
            [],
            list(steps[0].new_full((len(parameters),), _UNCORRECTED_STEP)),
            fused=True,
            amsgrad=False,
            beta1=BETAS[0],
            beta2=BETAS[1],
            lr=group["lr"] * adaptive_size,
            weight_decay=0,
            eps=EPSILON,
            maximize=False,
        )
        torch._foreach_sub_(parameters, torch._foreach_mul(first_moments, group["lr"] * momentum_size))
