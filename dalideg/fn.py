"""Operators for a user's DALI pipeline, on `cpu` or `gpu`, with or without conditionals.

Images are uint8 HWC RGB of any sizes. A level, `ids` or `epoch` is a number or a per-sample node on the CPU.
With `ids`, a sample's random numbers depend only on (seed, epoch, id), as in `Augment` and `degrade`. Without
`ids`, they come from DALI's generator, seeded by `seed` or else by the pipeline.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch

from dalideg.base.errors import InputError
from dalideg.degradations.levels import encode_levels
from dalideg.degradations.mixtures import resolve_mixture
from dalideg.degradations.plan import Plan, build_level_plan
from dalideg.engines import composite_degraded
from dalideg.engines.dali import runner  # noqa: F401  (raises an error with installation instructions)
from dalideg.engines.fused import FusedEngine
from dalideg.engines.pixels import get_image_sizes
from dalideg.kernels.ragged import RaggedBatch
from dalideg.kernels.rng import check_seed
from dalideg.loading.augment import Augment, check_ids

# isort: split
from nvidia.dali import fn as dali
from nvidia.dali import types
from nvidia.dali.data_node import DataNode
from nvidia.dali.pipeline import do_not_convert

__all__ = ["augment", "blur", "cutblur", "degrade", "erase", "jpeg", "noise", "salt_pepper"]

PlanBuilder = Callable[[np.ndarray, np.ndarray, np.ndarray], Plan]  # of (sizes, ids, epochs or levels)

MAX_STACKED_PIXELS = 96 * 96  # on a CPU, one call per larger image is faster than stacking the images


@do_not_convert
def augment(
    images: Any,
    degradation: str = "jpeg",
    method: str = "erase-cutblur",
    *,
    ids: Any = None,
    epoch: Any = 0,
    seed: int | None = None,
    **settings: Any,
) -> Any:
    """Apply a training method: flip, degradation, box and padded crop.

    Args:
        images: A DALI node of uint8 HWC RGB images.
        degradation: A degradation, chain or mixture.
        method: The name of a training method.
        ids: The sample ids, which make the result reproducible.
        epoch: The epoch number.
        seed: The random seed.
        **settings: Other arguments of `Augment`, such as `flip` and `pad`.

    Returns:
        A node of uint8 HWC images, with the sizes and device of `images`.
    """
    if settings.get("engine", "fused") != "fused":
        raise InputError("dalideg.fn always uses the fused kernels; omit the engine argument")
    augmenter = Augment(degradation, method, seed=seed or 0, **settings)
    return _add_render_operator([images], partial(_build_training_plan, augmenter), ids, epoch, seed)


@do_not_convert
def degrade(
    images: Any, degradation: str, levels: Any = (), *, ids: Any = None, seed: int | None = None
) -> Any:
    """Degrade whole images.

    Args:
        images: A DALI node of uint8 HWC RGB images.
        degradation: A degradation, chain or mixture that keeps the image size.
        levels: One level per step without a fixed level, as constants or a per-sample node. If omitted,
            levels are sampled from the ranges in `degradation`.
        ids: The sample ids, which make the result reproducible.
        seed: The random seed.

    Returns:
        A node of uint8 HWC images, with the sizes and device of `images`.
    """
    mixture = resolve_mixture(degradation)
    mixture.check_keeps_size()
    check_seed("seed", seed or 0)
    if not isinstance(levels, DataNode):
        if levels is None:
            raise InputError("levels must not be None; for clean images, omit the operator")
        encode_levels(mixture, levels, np.arange(1), 0)

    def plan(sizes: np.ndarray, ids: np.ndarray, levels: np.ndarray) -> Plan:
        return build_level_plan(*encode_levels(mixture, levels, ids, seed or 0), ids, seed or 0)

    return _add_render_operator([images], plan, ids, levels, seed)


def jpeg(images: Any, quality: Any) -> Any:
    """Apply JPEG compression, with the same pixels as Pillow.

    Args:
        images: A DALI node of uint8 HWC RGB images.
        quality: An integer from 1 to 100, or a per-sample node.

    Returns:
        A node of the degraded images.
    """
    return degrade(images, "jpeg", quality, ids=0)


def blur(images: Any, sigma: Any) -> Any:
    """Apply a Gaussian blur.

    Args:
        images: A DALI node of uint8 HWC RGB images.
        sigma: The standard deviation in pixels, from 0 to 20, or a per-sample node.

    Returns:
        A node of the degraded images.
    """
    return degrade(images, "blur", sigma, ids=0)


def noise(images: Any, sigma: Any, *, ids: Any = None, seed: int | None = None) -> Any:
    """Add Gaussian noise.

    Args:
        images: A DALI node of uint8 HWC RGB images.
        sigma: The standard deviation in gray levels, from 0 to 255, or a per-sample node.
        ids: The sample ids, which make the result reproducible.
        seed: The random seed.

    Returns:
        A node of the degraded images.
    """
    return degrade(images, "noise", sigma, ids=ids, seed=seed)


def salt_pepper(images: Any, density: Any, *, ids: Any = None, seed: int | None = None) -> Any:
    """Set random channel values to 0 or 255.

    Args:
        images: A DALI node of uint8 HWC RGB images.
        density: The fraction of values to replace, or a per-sample node.
        ids: The sample ids, which make the result reproducible.
        seed: The random seed.

    Returns:
        A node of the degraded images.
    """
    return degrade(images, "salt-pepper", density, ids=ids, seed=seed)


def erase(
    images: Any, *, box_prob: float = 1, ids: Any = None, epoch: Any = 0, seed: int | None = None
) -> Any:
    """Fill a random box with black.

    Args:
        images: A DALI node of uint8 HWC RGB images.
        box_prob: The probability that a sample gets a box.
        ids: The sample ids, which make the result reproducible.
        epoch: The epoch number.
        seed: The random seed.

    Returns:
        A node of the erased images.
    """
    return _add_render_operator([images], _make_box_plan_builder("erase", box_prob, seed), ids, epoch, seed)


def cutblur(
    outside: Any,
    inside: Any,
    *,
    box_prob: float = 1,
    ids: Any = None,
    epoch: Any = 0,
    seed: int | None = None,
) -> Any:
    """Copy a random box of `inside` to the same position in `outside`.

    Args:
        outside: A DALI node of uint8 HWC RGB images.
        inside: A node of images with the same sizes.
        box_prob: The probability that a sample gets a box.
        ids: The sample ids, which make the result reproducible.
        epoch: The epoch number.
        seed: The random seed.

    Returns:
        A node of the combined images.
    """
    return _add_render_operator(
        [outside, inside], _make_box_plan_builder("cutblur", box_prob, seed), ids, epoch, seed
    )


@do_not_convert
def _make_box_plan_builder(box: str, box_prob: float, seed: int | None) -> PlanBuilder:
    """Return a plan builder that applies only a box of type `box`."""
    augmenter = Augment(method="clean", clean_box=box, box_prob=box_prob, flip=False, pad=0, seed=seed or 0)
    return partial(_build_training_plan, augmenter)


@do_not_convert
def _build_training_plan(augmenter: Augment, sizes: np.ndarray, ids: np.ndarray, epochs: np.ndarray) -> Plan:
    """Return the plan for a batch whose samples may belong to different epochs."""
    plan = augmenter.plan(ids, int(epochs[0]), sizes)
    for epoch in np.unique(epochs[epochs != epochs[0]]):
        is_in_epoch = epochs == epoch
        plan.rows[is_in_epoch] = augmenter.plan(ids[is_in_epoch], int(epoch), sizes[is_in_epoch]).rows
    return plan


@do_not_convert
def _add_render_operator(
    images: list[Any], build_plan: PlanBuilder, ids: Any, values: Any, seed: int | None
) -> Any:
    """Add a Python operator that applies `build_plan`'s plan to each batch.

    `images` has the node of clean images, optionally followed by a node of degraded images.
    """
    if any(isinstance(node, DataNode) and node.device != "cpu" for node in (ids, values)):
        raise InputError("levels, ids and epoch must be on the CPU, like DALI's argument inputs")
    if ids is None:  # 16 bits at a time, because the generator works in floats
        id_shape = dali.cast(images[0].shape(device="cpu")[2:] * 0 + 4, dtype=types.INT32)
        ids = dali.random.uniform(range=(0, 65535), dtype=types.UINT16, shape=id_shape, seed=seed)
        ids = dali.reinterpret(ids, dtype=types.INT64, shape=[1])
    nodes = [node for node in (ids, values) if isinstance(node, DataNode)]
    operator = _RenderOperator(
        build_plan, [None if isinstance(argument, DataNode) else [argument] for argument in (ids, values)]
    )
    if images[0].device == "cpu":
        return dali.python_function(
            *nodes, *images, function=operator.run, batch_processing=True, output_layouts="HWC"
        )
    return dali.dl_tensor_python_function(
        *(node.gpu() for node in (*nodes, *images)),
        function=operator.run_on_gpu,
        batch_processing=True,
        output_layouts="HWC",
        device="gpu",
    )


class _RenderOperator:
    """The callback of a DALI Python operator, which runs the fused engine."""

    def __init__(self, build_plan: PlanBuilder, constants: list[list[Any] | None]) -> None:
        """`constants` has the ids and then the levels or epochs, with None for each that is a graph input."""
        self._build_plan = build_plan
        self._constants = constants
        self._engine = FusedEngine()
        self._last_outputs: list[Any] = []

    def run(self, *batches: Any) -> list[Any]:
        count = len(batches[0])
        if not count:  # a branch that no sample took
            return []
        remaining = iter(batches)
        ids, values = (
            np.array(constant * count if constant else next(remaining)) for constant in self._constants
        )
        clean, *degraded = remaining
        for image, *others in zip(clean, *degraded, strict=True):
            if image.shape[2:] != (3,) or image.dtype not in (np.uint8, torch.uint8):
                raise InputError(f"images must be uint8 (H, W, 3), not {image.dtype} {tuple(image.shape)}")
            if others and (others[0].shape, others[0].dtype) != (image.shape, image.dtype):
                raise InputError("inside and outside must have the same size and type")
        sizes = get_image_sizes(clean)
        plan = self._build_plan(
            sizes, check_ids(ids.ravel(), count), values.ravel() if values.size == count else values
        )

        if degraded:
            return [
                composite_degraded(
                    self._engine,
                    clean[index][None],
                    degraded[0][index][None],
                    plan[[index]].set_sources(0),
                    None,
                )[0]
                for index in range(count)
            ]
        is_small = isinstance(clean[0], torch.Tensor) or sizes[0].prod() <= MAX_STACKED_PIXELS
        if is_small and (sizes == sizes[0]).all():
            return list(
                self._engine.render(RaggedBatch.from_images(clean).flat.reshape(count, *clean[0].shape), plan)
            )
        return self._engine.render_each(clean, plan)

    def run_on_gpu(self, *batches: list[Any]) -> list[Any]:
        """Call `run` on DLPack tensors.

        DALI has synchronized its stream, so the inputs are complete and the previous outputs have been
        copied.
        """
        tensors: list[Any] = [list(map(torch.from_dlpack, batch)) for batch in batches]
        if not tensors[0]:
            return []
        for index in range(self._constants.count(None)):
            tensors[index] = torch.stack(tensors[index]).cpu().numpy()
        self._last_outputs = self.run(*tensors)
        torch.cuda.current_stream(self._last_outputs[0].device).synchronize()
        return list(map(torch.utils.dlpack.to_dlpack, self._last_outputs))
