"""Parse a restorer's `--degradation`: where it downscales, and what the engine applies."""

from typing import NamedTuple

from dalideg.base.errors import InputError
from dalideg.degradations.registry import DOWNSCALE, REAL_ESRGAN
from dalideg.degradations.syntax import StepSpec, parse_mixture

NONE = "none"
AUTO = "auto"
_DOWNSCALING_NAMES = (DOWNSCALE, REAL_ESRGAN)


class Recipe(NamedTuple):
    applied: str | None  # the degradation that an engine applies to each patch or test image
    downscales_first: bool = False  # every chain begins with downscale, which runs once per image
    downscales_in_chain: bool = False  # a step of `applied` downscales

    @property
    def downscales(self) -> bool:
        return self.downscales_first or self.downscales_in_chain

    def format_at_scale(self, scale: int) -> str | None:
        """Return `applied` with the level of each downscaling step fixed at `scale`."""

        def set_scale(step: StepSpec) -> StepSpec:
            return StepSpec(step.name, str(scale)) if step.name in _DOWNSCALING_NAMES else step

        return self.applied and ",".join(
            str(chain._replace(steps=tuple(map(set_scale, chain.steps))))
            for chain in parse_mixture(self.applied)
        )


def parse_recipe(name: str) -> Recipe:
    chains = parse_mixture(name)
    text = ",".join(map(str, chains))
    if text in (DOWNSCALE, NONE):
        return Recipe(None, text == DOWNSCALE)
    if any(step.is_replay or step.name == "max-side" for chain in chains for step in chain.steps):
        raise InputError(f"a restorer has one scale, so max-side and profile:P do not apply; got {name}")
    downscaling = [[step for step in chain.steps if step.name in _DOWNSCALING_NAMES] for chain in chains]
    if any(step.limits is not None for steps in downscaling for step in steps):
        raise InputError(f"--scale sets a restorer's scale factor, so omit that level from {name}")
    counts = set(map(len, downscaling))
    if counts not in ({0}, {1}):
        raise InputError(
            f"a model has one scale, so every chain in {name} must downscale once, or none may; "
            f"got {sorted(counts)} downscaling steps"
        )
    if all(len(chain.steps) > 1 and chain.steps[0].name == DOWNSCALE for chain in chains):
        remaining = (chain._replace(steps=chain.steps[1:]) for chain in chains)
        return Recipe(",".join(map(str, remaining)), downscales_first=True)
    return Recipe(text, downscales_in_chain=counts == {1})
