"""The parser of degradation strings. It checks syntax only; `mixtures` resolves names and levels.

    mixture = chain ("," chain)*
    chain   = step ("+" step)* [":" weight]
    step    = name ["=" level [".." level]] | "profile:" directory

Whitespace around names and numbers is ignored.
"""

import math
import os
import re
from collections.abc import Callable, Iterable
from functools import lru_cache
from typing import NamedTuple

from dalideg.base.errors import InputError

LEVEL_SYNTAX_HINT = "write a level as blur=1.5, and a range as jpeg=30..95"
REPLAY_PREFIX = "profile:"
REPLAY_UNIT = "replay"  # the unit of its only level
_WEIGHT_SEPARATOR = re.compile(r"(?<!^profile)(?<![+\s]profile):")


class StepSpec(NamedTuple):
    """One parsed step. `str` gives its text."""

    name: str
    limits: str | None = None  # the text after "=", if there is one

    def __str__(self) -> str:
        return self.name if self.limits is None else f"{self.name}={self.limits}"

    @property
    def is_fixed(self) -> bool:
        """Whether the step has a single level, as `blur=1.5` and `profile:P` do."""
        return self.is_replay or (self.limits is not None and ".." not in self.limits)

    @property
    def is_replay(self) -> bool:
        return self.name.startswith(REPLAY_PREFIX)

    def map_directory(self, function: Callable[[str], str]) -> "StepSpec":
        """Return the step with `function` applied to the absolute directory of `profile:P`."""
        if not self.is_replay:
            return self
        directory = os.path.abspath(os.path.expanduser(self.name.removeprefix(REPLAY_PREFIX)))
        return self._replace(name=REPLAY_PREFIX + function(directory))

    def parse_bounds(self) -> tuple[float, ...]:
        """Return the single level, or the two bounds of the range, in the order that they are written."""
        limits = self.limits or ""
        try:
            bounds = tuple(map(float, limits.split("..")))
        except ValueError:
            bounds = ()
        if len(bounds) not in (1, 2) or "..." in limits:
            raise InputError(f"cannot parse the level in {self}; {LEVEL_SYNTAX_HINT}")
        return bounds


class ChainSpec(NamedTuple):
    """One parsed chain. `str` gives its text."""

    steps: tuple[StepSpec, ...]
    weight: float = 1.0

    def __str__(self) -> str:
        text = "+".join(map(str, self.steps))
        return text if self.weight == 1 else f"{text}:{self.weight!r}".removesuffix(".0")


def split_mixture(mixture: str | Iterable[str]) -> list[str]:
    """Return the text of each chain, given a degradation string or a list of chains."""
    return [chain.strip() for chain in (mixture.split(",") if isinstance(mixture, str) else mixture)]


def parse_step(text: str) -> StepSpec:
    """Parse `name`, `name=level` or `name=low..high`."""
    name, equals, limits = text.partition("=")
    return StepSpec(name.strip(), limits.strip() if equals else None)


def parse_chain(text: str) -> ChainSpec:
    """Parse steps that are joined by "+", with an optional ":weight"."""
    steps, *weight_text = _WEIGHT_SEPARATOR.split(text, maxsplit=1)
    try:
        weight = float(weight_text[0]) if weight_text else 1.0
    except ValueError:
        weight = math.nan
    if not 0 < weight < 1e100:
        raise InputError(
            f"the weight in {text} must be a number above 0, as in jpeg:2,blur:1; {LEVEL_SYNTAX_HINT}"
        )
    return ChainSpec(tuple(map(parse_step, steps.split("+"))), weight)


@lru_cache(maxsize=1024)
def parse_mixture(text: str) -> tuple[ChainSpec, ...]:
    """Parse a degradation string into its chains."""
    return tuple(map(parse_chain, split_mixture(text)))


def list_step_names(text: str) -> list[str]:
    """Return the name of every step in a degradation string."""
    return [step.name for chain in parse_mixture(text) for step in chain.steps]


def _map_directories(text: str, function: Callable[[str], str]) -> str:
    if REPLAY_PREFIX not in text:
        return text
    return ",".join(
        str(chain._replace(steps=tuple(step.map_directory(function) for step in chain.steps)))
        for chain in parse_mixture(text)
    )


def check_replay_directory(directory: str) -> str:
    """Return `directory`, or raise InputError if a degradation string cannot contain it."""
    if re.search("[,+=:]", directory):
        raise InputError(f"the path of a profile must not contain any of , + = or :, but it is {directory}")
    return directory


def make_replay_paths_absolute(text: str) -> str:
    """Return the degradation string `text` with an absolute path in each `profile:P`, for storing."""
    return _map_directories(text, check_replay_directory)


def remove_replay_parents(text: str) -> str:
    """Return `text` with only the last path component in each `profile:P`, as results name it."""
    return _map_directories(text, os.path.basename)
