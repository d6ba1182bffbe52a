"""The degradations of a plan as built-in DALI operators, and their host-side parameters.

If the samples of a step need different operators, every operator runs. Its input is cropped to one pixel for
the samples that do not use it.
"""

from collections.abc import Iterator
from functools import lru_cache, reduce
from operator import add
from typing import Any

import numpy as np
from nvidia.dali import fn, types

from dalideg.base.errors import InputError
from dalideg.degradations.levels import LevelTable
from dalideg.degradations.plan import Plan
from dalideg.kernels import layout
from dalideg.kernels.families.noise.cpu import generate_noise_fields
from dalideg.kernels.families.noise.tables import IDENTITY_LEVEL, get_normal_quantiles

# Operator codes. Each stands for a DALI operator with fixed arguments.
JPEG, CLAMPED_FILTER, ZERO_FILTER, NOISE = range(4)
StepOperators = tuple[tuple[int, ...], ...]  # the operator codes that each step can use
ParameterBatch = np.ndarray | list[np.ndarray]


_OPERATOR_BY_FAMILY = {
    layout.JPEG: JPEG,
    layout.FILTER: CLAMPED_FILTER,
    layout.GAUSSIAN: NOISE,
    layout.IMPULSE: NOISE,
}


def _get_operator_codes(levels: np.ndarray) -> np.ndarray:
    """Return the operator code of each level table row."""
    codes, indices = np.unique(levels[:, layout.FAMILY], return_inverse=True)
    if not _OPERATOR_BY_FAMILY.keys() >= set(codes.tolist()):
        raise InputError("DALI has no operator for this degradation; use the fused engine")
    operators = np.array([_OPERATOR_BY_FAMILY[code] for code in codes.tolist()], int)[indices]
    return np.where(
        (operators == CLAMPED_FILTER) & (levels[:, layout.ZERO_BORDER] == 1), ZERO_FILTER, operators
    )


@lru_cache(maxsize=64)
def get_step_operators(table: LevelTable) -> StepOperators:
    """Return the operator codes that each step of the table's chains can use."""
    return tuple(
        tuple(np.unique(_get_operator_codes(table.rows[firsts])).tolist())
        for firsts in table.spans[:, :, 0].T
    )


def count_parameters(step_operators: StepOperators) -> int:
    """Return the number of batches that `iterate_parameters` yields."""
    filters = sum(
        operator in (CLAMPED_FILTER, ZERO_FILTER) for operators in step_operators for operator in operators
    )
    return filters + sum(len(operators) + (len(operators) > 1) for operators in step_operators)


def iterate_parameters(plan: Plan, sizes: np.ndarray) -> Iterator[ParameterBatch]:
    """Yield the per-sample operator parameters of `plan`, in the order that `apply_steps` consumes them."""
    is_degraded = plan.uses_fill(layout.DEGRADED)
    for step, operators in enumerate(get_step_operators(plan.table)):
        levels = plan.table.rows[plan.rows[:, layout.LEVEL + step]]
        sample_operators = _get_operator_codes(levels)
        usage_masks = [is_degraded & (sample_operators == operator) for operator in operators]
        if len(operators) > 1:  # each operator's output size, which is 0 for the samples that do not use it
            yield np.stack([sizes * is_used[:, None] for is_used in usage_masks], axis=1).astype(np.int32)
        for operator, is_used in zip(operators, usage_masks, strict=True):
            if operator == JPEG:
                yield np.where(is_used, levels[:, layout.AMOUNT], 1)[:, None]
            elif operator == NOISE:
                yield _generate_noise(
                    plan,
                    np.where(is_used[:, None], levels[:, : layout.VALUES], IDENTITY_LEVEL),
                    sizes,
                    is_used,
                )
            else:
                yield _expand_taps(
                    levels[:, layout.VALUES + 1 :: 2], np.where(is_used, levels[:, layout.VERTICAL_TAPS], 1)
                )
                yield _expand_taps(
                    levels[:, layout.VALUES :: 2], np.where(is_used, levels[:, layout.AMOUNT], 1)
                )


def _expand_taps(half_kernels: np.ndarray, counts: np.ndarray) -> ParameterBatch:
    """Convert fixed-point half kernels to full float32 kernels, each of its actual length."""
    half_kernels = (half_kernels[:, : counts.max()] / (1 << layout.TAP_BITS)).astype(np.float32)
    taps = np.concatenate([half_kernels[:, :0:-1], 2 * half_kernels[:, :1], half_kernels[:, 1:]], axis=1)
    return [
        row[margin : len(row) - margin]
        for row, margin in zip(taps, (half_kernels.shape[1] - counts).tolist(), strict=True)
    ]


def _generate_noise(plan: Plan, levels: np.ndarray, sizes: np.ndarray, is_used: np.ndarray) -> ParameterBatch:
    """Generate each sample's noise on the host. DALI's own noise depends on the index in the batch."""
    sizes = np.where(is_used[:, None], sizes, 1)
    ends = np.cumsum(3 * sizes.prod(axis=1))
    fields = generate_noise_fields(plan.rows, levels, get_normal_quantiles(), ends)
    if (sizes == sizes[0]).all():
        return fields.reshape(-1, *sizes[0], 3)
    spans = zip(ends.tolist(), sizes.tolist(), strict=True)
    return [
        fields[end - 3 * height * width : end].reshape(height, width, 3) for end, (height, width) in spans
    ]


def apply_steps(images: Any, step_operators: StepOperators, nodes: list[Any]) -> Any:
    """Add the operators of every step to the graph. `nodes` are the parameter inputs."""
    remaining_nodes = iter(nodes)
    for operators in step_operators:
        if len(operators) == 1:
            images = _apply_operator(images, operators[0], remaining_nodes)
            continue
        output_sizes = next(remaining_nodes)
        extents = fn.cast(output_sizes + (output_sizes == 0), dtype=types.INT32)
        results = [
            _apply_operator(
                fn.slice(images, start=[0, 0], shape=extents[index], axes=[0, 1]), operator, remaining_nodes
            )
            for index, operator in enumerate(operators)
        ]
        # Not multi_paste, whose GPU back end reads every input with the first one's row length.
        images = reduce(add, [result * (output_sizes[index, 0] > 0) for index, result in enumerate(results)])
    return images


def _apply_operator(images: Any, operator: int, remaining_nodes: Iterator[Any]) -> Any:
    """Add one operator to the graph, taking its parameters from `remaining_nodes`."""
    parameter = next(remaining_nodes)
    if operator == JPEG:
        return fn.jpeg_compression_distortion(images, quality=parameter[0])
    if operator == NOISE:
        return fn.cast(images + (parameter.gpu() if images.device == "gpu" else parameter), dtype=types.UINT8)
    # gaussian_blur has another border and radius, and is several times slower.
    border = "constant" if operator == ZERO_FILTER else "clamp"
    columns = fn.filter(images, fn.reshape(parameter, shape=[-1, 1]), border=border, dtype=types.FLOAT)
    return fn.cast(
        fn.filter(columns, fn.reshape(next(remaining_nodes), shape=[1, -1]), border=border), dtype=types.UINT8
    )
