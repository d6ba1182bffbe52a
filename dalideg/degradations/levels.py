"""Level tables, which hold the kernel parameters that a plan indexes, and the encoding of levels."""

from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import zip_longest
from typing import Any

import numpy as np
import torch

from dalideg.base.errors import InputError
from dalideg.degradations.mixtures import Chain, Mixture
from dalideg.degradations.registry import Degradation
from dalideg.degradations.syntax import LEVEL_SYNTAX_HINT
from dalideg.degradations.unfused import UnfusedDegradation, decode_unfused_levels
from dalideg.kernels import layout, rng
from dalideg.kernels.families import find_family
from dalideg.kernels.families.noise.tables import IDENTITY_LEVEL, offset_random_stream
from dalideg.kernels.native import kernel

_FIRST_LEVEL = np.array([[0]])
_CLEAN = np.array([[-1]])


@dataclass(frozen=True, eq=False)
class LevelTable:
    """The kernel parameters of every level of every step of a mixture."""

    rows: np.ndarray  # one row per level that a plan can index
    # (first row, row count) per chain and step. Shorter chains are left-padded with identity steps.
    spans: np.ndarray
    cumulative_weights: np.ndarray  # of the chains, normalized to end at 1
    # One entry per chain and step. It is empty if every step is fused.
    unfused_steps: tuple[tuple[UnfusedDegradation | None, ...], ...] = ()

    @classmethod
    def from_single_step(cls, rows: np.ndarray, unfused: UnfusedDegradation | None = None) -> "LevelTable":
        return cls(rows, np.array([[[0, len(rows)]]]), np.array([1.0]), ((unfused,),) if unfused else ())

    @cached_property
    def fused_only(self) -> "LevelTable":
        """This table as single-step chains, with identity rows replacing those of unfused degradations."""
        rows = self.rows.copy()
        rows[rows[:, layout.FAMILY] == layout.UNFUSED, : layout.VALUES] = IDENTITY_LEVEL
        first_rows = self.spans[:, :, 0].reshape(-1, 1, 1)
        return LevelTable(
            rows,
            np.concatenate([first_rows, self.spans[:, :, 1].reshape(-1, 1, 1)], axis=2),
            self.cumulative_weights,
        )

    @cached_property
    def size_changing_chains(self) -> np.ndarray:
        """A mask of the chains that change the image size. It is empty if every step is fused."""
        return np.array(
            [any(step and step.changes_size for step in steps) for steps in self.unfused_steps], bool
        )

    @cached_property
    def changes_size(self) -> bool:
        return bool(self.size_changing_chains.any())

    def find_chains(self, plan_rows: np.ndarray) -> np.ndarray:
        """Return the chain index of each plan row, from the table row of its last step."""
        return np.searchsorted(self.spans[:, -1, 0], plan_rows[:, -1], "right") - 1

    @cached_property
    def families(self) -> frozenset[int]:
        return frozenset(self.rows[:, layout.FAMILY].tolist())

    @cached_property
    def radius(self) -> int:
        """The largest distance, in input pixels, at which any chain reads neighboring pixels."""
        radii = np.zeros(len(self.rows), int)
        for code in self.families - {layout.UNFUSED}:
            get_radii = find_family(code).get_radii
            if get_radii:
                is_in_family = self.rows[:, layout.FAMILY] == code
                radii[is_in_family] = get_radii(self.rows[is_in_family])
        chain_radii = []
        for spans, unfused_steps in zip_longest(self.spans, self.unfused_steps, fillvalue=()):
            total = 0
            scale = 1
            for (first, count), unfused in zip_longest(spans, unfused_steps):
                if unfused and unfused.downscales:
                    scale = int(decode_unfused_levels(self.rows[first : first + 1])[0])
                total += scale * (unfused.radius if unfused else int(radii[first : first + count].max()))
            chain_radii.append(total)
        return max(chain_radii)


NO_LEVELS = LevelTable.from_single_step(IDENTITY_LEVEL)  # for plans that degrade nothing


@lru_cache(maxsize=1024)
def build_level_table(degradation: Degradation, levels: tuple[float, ...]) -> LevelTable:
    """Return the table of one degradation at `levels`."""
    return LevelTable.from_single_step(
        degradation.encode(degradation.validate_levels(levels)), degradation.unfused
    )


def build_mixture_table(mixture: Mixture, grids: Any) -> LevelTable:
    """Return the table of `mixture`. `grids` has the levels of each of its steps."""
    longest = max(len(chain.steps) for chain in mixture.chains)
    remaining = iter(grids)
    parts: list[np.ndarray] = []
    for chain in mixture.chains:
        parts += [IDENTITY_LEVEL] * (longest - len(chain.steps))
        for step_index, step in enumerate(chain.steps):
            rows = step.encode(step.validate_levels(next(remaining)))
            parts.append(
                offset_random_stream(
                    rows, [previous.name for previous in chain.steps[:step_index]].count(step.name)
                )
            )
    counts = np.array(list(map(len, parts)))
    cumulative_weights = np.cumsum(mixture.weights)
    spans = np.column_stack([np.cumsum(counts) - counts, counts]).reshape(-1, longest, 2)
    unfused_steps = tuple(
        (None,) * (longest - len(chain.steps)) + tuple(step.unfused for step in chain.steps)
        for chain in mixture.chains
    )
    return LevelTable(
        layout.concatenate_tables(parts),
        spans,
        cumulative_weights / cumulative_weights[-1],
        unfused_steps if any(map(any, unfused_steps)) else (),
    )


@lru_cache(maxsize=1024)
def encode_chain_levels(chain: Chain, levels: tuple[float, ...]) -> tuple[LevelTable, np.ndarray]:
    """Return what `encode_levels` does, for images that all have the same level at each step of `chain`."""
    table = build_mixture_table(Mixture((chain,), (1,)), [[level] for level in levels])
    return table, table.spans[:, :, 0].copy()


def encode_levels(mixture: Mixture, levels: Any, ids: np.ndarray, seed: int) -> tuple[LevelTable, np.ndarray]:
    """Return a table of `levels`, and the table row of each image and step. Row -1 means clean."""
    steps = mixture.steps
    if levels is None and mixture.free_steps:
        return NO_LEVELS, _CLEAN
    is_numpy = isinstance(levels, np.ndarray | np.generic) and levels.dtype.kind in "iuf"
    if is_numpy and levels.size == 1 and levels.shape in ((), ids.shape):
        levels = levels.item()
    if len(steps) == 1 and type(levels) in (int, float):
        return build_level_table(steps[0], (levels,)), _FIRST_LEVEL
    values, is_degraded = _resolve_step_levels(mixture, levels, ids, seed)
    if not is_degraded.any():
        return NO_LEVELS, _CLEAN
    if len(is_degraded) == 1 and len(mixture.chains) == 1 and values.dtype.kind in "iuf":
        return encode_chain_levels(mixture.chains[0], tuple(values[0].tolist()))
    if len(steps) == 1 and not steps[0].unfused and values.dtype.kind in "iuf":
        grid, table = _get_grid_table(steps[0])
        indices = grid[:-1].searchsorted(values)
        if (grid[indices] == values).all():  # a GPU has this table already
            return table, _mark_clean_images(indices, is_degraded)
    unique_levels = [
        np.unique(step.validate_levels(step_levels), return_inverse=True)
        for step, step_levels in zip(steps, values.T, strict=True)
    ]
    if len(steps) == 1:
        distinct_levels, indices = unique_levels[0]
        table = LevelTable.from_single_step(steps[0].encode(distinct_levels), steps[0].unfused)
        return table, _mark_clean_images(indices[:, None], is_degraded)
    table = build_mixture_table(mixture, [distinct for distinct, _ in unique_levels])
    remaining = iter(unique_levels)
    options = np.repeat(table.spans[:, None, :, 0], len(is_degraded), axis=1)  # chain, image, step
    for option, chain in zip(options, mixture.chains, strict=True):
        for column in range(-len(chain.steps), 0):
            option[is_degraded, column] += next(remaining)[1]
    options[:, ~is_degraded] = -1
    return table, options[
        _sample_chains(table.cumulative_weights, ids, seed), np.arange(len(ids)) % len(is_degraded)
    ]


@lru_cache(maxsize=64)
def _get_grid_table(degradation: Degradation) -> tuple[np.ndarray, LevelTable]:
    """Return the ascending levels of the degradation's grid, and their table."""
    grid = sorted(degradation.grid)
    return np.array(grid), build_level_table(degradation, tuple(grid))


def _mark_clean_images(table_rows: np.ndarray, is_degraded: np.ndarray) -> np.ndarray:
    """Return the (count, 1) `table_rows` of the degraded images, with a row of -1 for each clean image."""
    rows = np.full((len(is_degraded), 1), -1)
    rows[is_degraded] = table_rows
    return rows


def _resolve_step_levels(
    mixture: Mixture, levels: Any, ids: np.ndarray, seed: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the level of every step for each degraded image, and the mask of degraded images.

    `levels` covers the free steps. If it is None or (), each image samples its levels from their ranges.
    """
    steps = mixture.steps
    free_steps = mixture.free_steps
    is_omitted = levels is None or (isinstance(levels, tuple) and not levels)
    if is_omitted and len(ids):
        if unbounded_steps := [step.name for step in free_steps if not step.limits]:
            raise InputError(f"give a level for {unbounded_steps[0]}: pass levels, or {LEVEL_SYNTAX_HINT}")
        uniforms = rng.sample_uniform(ids if free_steps else ids[:1], len(steps), seed, rng.LEVELS, 0)
        sampled = [
            np.array(step.grid)[(step_uniforms * len(step.grid)).astype(int)]
            for step, step_uniforms in zip(steps, uniforms.T, strict=True)
        ]
        return np.column_stack(sampled), np.ones(len(uniforms), bool)
    host_levels = levels.cpu() if isinstance(levels, torch.Tensor) else levels
    values, is_degraded = _validate_level_shape(
        free_steps[:1] if mixture.has_single_unit else free_steps or steps, host_levels, len(ids)
    )
    if values.shape[1] == len(steps) or not is_degraded.any():
        return values, is_degraded
    columns = iter(np.broadcast_to(values, (len(values), len(free_steps))).T)
    return np.column_stack(
        [np.full(len(values), step.grid[0]) if step.is_fixed else next(columns) for step in steps]
    ), is_degraded


def _validate_level_shape(
    steps: tuple[Degradation, ...], levels: Any, count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return one row of levels per degraded image, or one row for all, and the mask of degraded images."""
    level_shape = () if len(steps) == 1 else (len(steps),)
    expected = (
        "one level"
        if len(steps) == 1
        else f"one tuple of {len(steps)} levels (one per step without a fixed level)"
    )
    is_sequence = isinstance(levels, list | tuple) or (getattr(levels, "dtype", None) == "O" and levels.ndim)
    is_degraded = (
        np.array([level is not None for level in levels]) if is_sequence and len(levels) == count else None
    )
    try:
        values = np.asarray(
            levels if is_degraded is None else [level for level in levels if level is not None]
        )
    except ValueError:
        raise InputError(f"levels must be {expected}, or one for each of the {count} images") from None
    if values.shape == level_shape and (is_degraded is None or is_degraded.all()):
        return values.reshape(1, len(steps)), np.ones(1, bool)
    is_degraded = np.ones(count, bool) if is_degraded is None else is_degraded
    if values.shape != (is_degraded.sum(), *level_shape) and (is_degraded.any() or values.size):
        actual = f"shape {values.shape}" if values.shape else "a scalar"
        raise InputError(f"levels must be {expected}, or one for each of the {count} images; got {actual}")
    return values.reshape(-1, len(steps)), is_degraded


@kernel
def _sample_chains(cumulative_weights: np.ndarray, ids: np.ndarray, seed: int) -> np.ndarray:
    """Return a random chain index for each sample id."""
    chosen = np.empty(len(ids), np.int64)
    for sample in range(len(ids)):
        chosen[sample] = rng.sample_categorical(
            rng.derive_sample_key(seed, rng.NOISE, 0, ids[sample]), 0, cumulative_weights
        )
    return chosen
