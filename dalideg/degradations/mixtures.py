"""Combinations of degradations: `blur=1.5+jpeg` is a chain, and `jpeg=30..95:2,blur` a weighted mixture."""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any

from dalideg.base.errors import InputError
from dalideg.degradations.corruptions import STANDARD_CORRUPTIONS
from dalideg.degradations.corruptions.constants import PROFILES
from dalideg.degradations.level_range import LevelRange, make_grid
from dalideg.degradations.registry import REAL_ESRGAN, Degradation, configure_real_esrgan, find_degradation
from dalideg.degradations.replay import load_replay
from dalideg.degradations.syntax import ChainSpec, StepSpec, parse_mixture, remove_replay_parents

MAX_STEPS = 64  # in all the chains of a mixture


@dataclass(frozen=True)
class Chain:
    """Degradations that are applied in sequence. A step without a fixed level is a free step."""

    steps: tuple[Degradation, ...]

    @cached_property
    def spec_text(self) -> str:
        """The degradation string that resolves to this chain."""
        return "+".join(step.spec_text for step in self.steps)

    @cached_property
    def name(self) -> str:
        """The chain's name in results, which has no directory paths."""
        return remove_replay_parents(self.spec_text)

    @property
    def free_steps(self) -> tuple[Degradation, ...]:
        return tuple(step for step in self.steps if not step.is_fixed)

    @cached_property
    def scale(self) -> LevelRange:
        """The level range of the only free step, or the joint severity range of several free steps."""
        free_steps = self.free_steps or self.steps[-1:]
        level_range = free_steps[0] if len(free_steps) == 1 else make_severity_range(self.name)
        digest = "".join(step.digest for step in self.steps)
        return replace(LevelRange(**level_range.to_config()), name=self.name, digest=digest)

    def get_step_levels(self, level: float) -> tuple[float, ...]:
        """Return the level of each step, given one `level` from the chain's level range."""
        free_steps = self.free_steps
        return self.fill_fixed_levels(
            [level] if len(free_steps) == 1 else [severity_to_level(step, level) for step in free_steps]
        )

    def fill_fixed_levels(self, free_levels: Iterable[float]) -> tuple[float, ...]:
        """Return the level of each step, given the levels of the free steps."""
        remaining = iter(free_levels)
        return tuple(step.grid[0] if step.is_fixed else next(remaining) for step in self.steps)


@dataclass(frozen=True)
class Mixture:
    """Weighted chains, of which each sample gets one at random."""

    chains: tuple[Chain, ...]
    weights: tuple[float, ...]

    @cached_property
    def steps(self) -> tuple[Degradation, ...]:
        """The steps of all chains, in the order of the degradation string."""
        return tuple(step for chain in self.chains for step in chain.steps)

    @cached_property
    def free_steps(self) -> tuple[Degradation, ...]:
        return tuple(step for step in self.steps if not step.is_fixed)

    @property
    def has_single_unit(self) -> bool:
        """Whether a single level applies to all free steps, as the severity of corruptions does."""
        are_corruptions = all("/" in step.name for step in self.free_steps)
        return len(self.free_steps) == 1 or (
            are_corruptions and all(len(chain.free_steps) == 1 for chain in self.chains)
        )

    @cached_property
    def changes_size(self) -> bool:
        return any(step.unfused and step.unfused.changes_size for step in self.steps)

    def check_keeps_size(self) -> None:
        for step in self.steps:
            if step.unfused and step.unfused.changes_size:
                raise InputError(
                    f"{step.name} changes the image size, so it needs a resize after it, as in a Loader or a "
                    "classifier's sweep; the degradation resize keeps the size"
                )

    def get_grids(self, levels: Iterable[float] | None) -> tuple[tuple[float, ...], ...]:
        """Return the levels that each step samples from. If the free steps' units differ, `levels` are
        severities.
        """
        if levels is None:
            return tuple(step.grid for step in self.steps)
        name = ",".join(chain.name for chain in self.chains)
        if not self.free_steps:
            raise InputError(f"every level of {name} is fixed, so it takes no levels")
        if self.has_single_unit:
            return tuple(step.sort_by_severity(None if step.is_fixed else levels) for step in self.steps)
        severities = make_severity_range(name).sort_by_severity(levels)
        return tuple(
            step.sort_by_severity([severity_to_level(step, severity) for severity in severities])
            for step in self.steps
        )


def make_severity_range(name: str) -> LevelRange:
    """Return the range of joint severities, whose default grid is 0.05, 0.1, ..., 1."""
    return LevelRange(name, "severity", (0.01, 1), make_grid(20, 20))


def severity_to_level(step: Degradation, severity: float) -> float:
    """Return the level at fraction `severity` of the step's grid."""
    return step.grid[math.ceil(round(severity * len(step.grid), 6)) - 1]


@lru_cache(maxsize=1024)
def _restrict_levels(step: Degradation, limits: str) -> Degradation:
    """Restrict `step` to the single level, or to the grid levels within the range, that `limits` gives."""
    bounds = StepSpec(step.name, limits).parse_bounds()
    if len(bounds) == 1:
        step.validate_levels(bounds)
    elif not step.valid[0] <= min(bounds) <= max(bounds) <= step.valid[1] or math.isnan(sum(bounds)):
        raise InputError(
            f"the bounds of {step.name}={limits} must be from {step.valid[0]:g} to {step.valid[1]:g}"
        )
    grid = (
        list(bounds)
        if len(bounds) == 1
        else [level for level in step.grid if min(bounds) <= level <= max(bounds)]
    )
    if not grid:
        raise InputError(
            f"{step.name}={limits} contains no level of the grid, {step.grid[0]:g} to {step.grid[-1]:g}"
        )
    text = "..".join(f"{bound:.7g}" for bound in sorted(bounds))
    return replace(step, grid=tuple(grid), valid=(min(grid), max(grid)), limits=text)


def _resolve_step(spec: StepSpec, real_esrgan: Mapping[str, Any] | None) -> Degradation:
    """Return the registered degradation for `spec`, restricted to its levels."""
    name, limits = spec
    if spec.is_replay:
        if limits is not None:
            raise InputError(f"{spec} takes no level, and its directory must not contain =")
        return load_replay(name)
    if name in PROFILES:
        raise InputError(f"{name} is 15 corruptions, and a chain takes one, as in {name}/fog+jpeg")
    step = (
        configure_real_esrgan(real_esrgan) if real_esrgan and name == REAL_ESRGAN else find_degradation(name)
    )
    return step if limits is None else _restrict_levels(step, limits)


def _expand_profiles(chains: Iterable[ChainSpec]) -> Iterator[ChainSpec]:
    """Replace each profile name with its 15 standard corruptions, which split its weight equally."""
    for chain in chains:
        name, limits = chain.steps[0]
        if len(chain.steps) == 1 and name in PROFILES:
            for corruption in STANDARD_CORRUPTIONS:
                yield ChainSpec(
                    (StepSpec(f"{name}/{corruption}", limits),), chain.weight / len(STANDARD_CORRUPTIONS)
                )
        else:
            yield chain


def resolve_mixture(name: str, real_esrgan: Mapping[str, Any] | None = None) -> Mixture:
    """Parse the degradation string `name`, and look up its steps in the registry.

    `apply_real_esrgan` overrides the published constants of that degradation.
    """
    if not isinstance(name, str):
        raise InputError(f"degradation must be a string, such as jpeg,blur+noise; got {name!r:.60}")
    if name.count(",") + name.count("+") >= MAX_STEPS:
        raise InputError(f"a mixture may have at most {MAX_STEPS} steps")
    if real_esrgan and REAL_ESRGAN not in name:
        raise InputError(f"the setting real_esrgan requires the degradation {REAL_ESRGAN}; got {name}")
    specs, weights = zip(*_expand_profiles(parse_mixture(name)), strict=True)
    chains = [tuple([_resolve_step(step, real_esrgan) for step in steps]) for steps in specs]
    return _get_cached_mixture(tuple(chains), weights)


@lru_cache(maxsize=1024)
def _get_cached_mixture(chains: tuple[tuple[Degradation, ...], ...], weights: tuple[float, ...]) -> Mixture:
    """Return a shared instance, since its cached properties cost as much as degrading a small image."""
    return Mixture(tuple(map(Chain, chains)), weights)
