"""The steps of a sweep: the clean images, and then each level of each degradation."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np

from dalideg.base.errors import InputError, check_integer
from dalideg.degradations.level_range import LevelRange, make_grid
from dalideg.degradations.levels import encode_chain_levels
from dalideg.degradations.mixtures import Chain, Mixture, resolve_mixture, severity_to_level
from dalideg.degradations.plan import Plan, build_clean_plan, build_level_plan
from dalideg.degradations.registry import REAL_ESRGAN
from dalideg.degradations.syntax import split_mixture

FGSM = LevelRange("fgsm", "epsilon", (1, 255), make_grid(10), 1)  # needs model gradients
MAX_GRID_SIZE = 100


@dataclass(frozen=True)
class SweepStep:
    name: str
    levels: tuple[float, ...] = ()  # one for a curve, two for a grid, none for clean images
    chain: Chain | None = None

    def build_plan(self, ids: np.ndarray, seed: int) -> Plan:
        """Return the plan that applies this step's degradation to the samples `ids`."""
        if self.chain is None:
            return build_clean_plan(ids)
        levels = (
            self.chain.fill_fixed_levels(self.levels)
            if len(self.levels) > 1
            else self.chain.get_step_levels(*self.levels)
        )
        return build_level_plan(*encode_chain_levels(self.chain, levels), ids, seed)


@dataclass(frozen=True)
class SweepPlan:
    scales: dict[str, LevelRange]  # the level range of each curve
    steps: tuple[SweepStep, ...]  # the first is the clean images, which all curves share

    @classmethod
    def clean_only(cls, name: str) -> "SweepPlan":
        return cls({name: LevelRange(name, "level", (0, 0), ())}, (SweepStep(""),))

    @property
    def _mixture(self) -> Mixture:
        return Mixture(tuple({step.chain for step in self.steps if step.chain}), ())

    @property
    def changes_size(self) -> bool:
        return self._mixture.changes_size

    def check_keeps_size(self) -> None:
        self._mixture.check_keeps_size()

    def to_config(self) -> list[Any]:
        digests = [scale.digest for scale in self.scales.values() if scale.digest]
        return [*digests, *([step.name, *step.levels] for step in self.steps)]


def plan_sweep(
    degradation: str | Sequence[str],
    levels: Iterable[float] | None = None,
    grid: int | None = None,
    real_esrgan: Mapping[str, Any] | None = None,
) -> SweepPlan:
    """Return the steps of a sweep. Each component of a mixture gets a separate curve.

    With `grid`, a chain of two free steps is swept over `grid` x `grid` pairs of levels.
    """
    names = split_mixture(degradation)
    if not names:
        raise InputError("degradation is empty; name at least one")
    chains: dict[str, Chain | None] = {}
    for name in names:
        if name == FGSM.name:
            chains[name] = None
        else:
            for component in resolve_mixture(name, real_esrgan if REAL_ESRGAN in name else None).chains:
                if (
                    chains.setdefault(component.name, component) or component
                ).scale.digest != component.scale.digest:
                    raise InputError(f"two different profiles have the name {component.name}; rename one")
    has_single_unit = (
        FGSM.name not in chains and Mixture(tuple(filter(None, chains.values())), ()).has_single_unit
    )
    if levels is not None and len(chains) > 1 and not has_single_unit:
        raise InputError(
            f"levels cannot apply to {', '.join(chains)}, whose units differ; "
            f"name one, as in --degradation {next(iter(chains))}"
        )
    scales = {name: chain.scale if chain else FGSM for name, chain in chains.items()}
    steps = [SweepStep("")]
    for name, chain in chains.items():
        if grid is None:
            steps += [SweepStep(name, (level,), chain) for level in scales[name].sort_by_severity(levels)]
            continue
        check_integer("grid", grid, 2, MAX_GRID_SIZE)
        if chain is None or len(chain.free_steps) != 2 or levels is not None:
            raise InputError(
                f"grid requires a chain of two free steps, such as blur+jpeg, and no levels; got {name}"
            )
        axis_levels = (
            step.sort_by_severity([severity_to_level(step, severity) for severity in make_grid(grid, grid)])
            for step in chain.free_steps
        )
        steps += [SweepStep(name, pair, chain) for pair in product(*axis_levels)]
    return SweepPlan(scales, tuple(steps))
