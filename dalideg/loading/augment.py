"""`degrade` and `Augment`: apply degradations and training methods to images in memory."""

import os
import random
from collections import UserDict
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache, partial
from itertools import accumulate, pairwise
from typing import Any, cast

import numpy as np
import torch
from PIL import Image

from dalideg.base.errors import InputError, check_integer
from dalideg.degradations.levels import build_mixture_table, encode_levels
from dalideg.degradations.methods import find_method
from dalideg.degradations.mixtures import resolve_mixture
from dalideg.degradations.plan import Plan, build_level_plan, sample_training_plan
from dalideg.engines import Engine, create_engine
from dalideg.engines.pixels import ImageBatch, transform_images
from dalideg.kernels.rng import MAX_SEED, check_seed
from dalideg.loading.annotations import transform_sample
from dalideg.loading.floats import is_floating_point, transform_floats

_GRAY = (0.5, 0.5, 0.5)


@cache
def _get_engine(name: str, process_id: int) -> Engine:
    """Return one engine per process, because a DALI pipeline's threads do not survive a fork."""
    return create_engine(name)


@cache
def _get_entropy_source(process_id: int) -> random.Random:
    return random.Random()


def _draw_seed() -> int:
    """Draw from torch's default generator, so that `torch.manual_seed` repeats the result."""
    return int(torch.randint(MAX_SEED, (), device="cpu"))


def _render_images(
    images: Any, engine: str, build_plan: Callable[[ImageBatch], Plan]
) -> tuple[Any, np.ndarray]:
    """Apply a plan to one image or batch of any type. Return the result, and the plan's rows."""
    if is_floating_point(images):
        return transform_floats(images, partial(_render_images, engine=engine, build_plan=build_plan))
    plans = []

    def render(pixels: ImageBatch) -> ImageBatch:
        plans.append(build_plan(pixels))
        return _get_engine(engine, os.getpid()).render(pixels, plans[0])

    return transform_images(images, render), plans[0].rows


def _get_item_slices(items: Sequence[Any]) -> list[slice]:
    """Return the positions of each item's images among all of them. An item is an image or a batch."""
    counts = (len(item) if getattr(item, "ndim", 0) == 4 else 1 for item in items)
    return [slice(*bounds) for bounds in pairwise(accumulate(counts, initial=0))]


def degrade[Images: (np.ndarray, torch.Tensor, Image.Image, list[Any], tuple[Any, ...])](
    images: Images,
    degradation: str,
    levels: Any = (),
    *,
    seed: int | None = None,
    ids: Any = None,
    engine: str = "fused",
    real_esrgan: Mapping[str, Any] | None = None,
) -> Images:
    """Apply a degradation to uint8 images, or to floats from 0 to 1.

    Floats are rounded to 8 bits, and their gradient passes straight through.

    Args:
        images: A NumPy array (N, H, W, 3), a tensor (N, 3, H, W) or a PIL image. N is optional.
            A list or tuple of these may have mixed sizes.
        degradation: A degradation, chain or mixture, such as "jpeg" or "blur+jpeg".
        levels: One level, or one per image. None leaves an image clean. For a chain or mixture, a level is a
            tuple with one number per free parameter.
        seed: The random seed. Without `seed` and `ids`, every call draws new noise.
        ids: One integer per image, which keys its random draws. Default: its index in the batch.
        engine: "fused" or "dali".
        real_esrgan: Overrides for the constants of the real-esrgan degradation.

    Returns:
        The degraded images, with the type, dtype, layout and device of `images`.
    """
    mixture = resolve_mixture(degradation, real_esrgan)
    if seed is None:
        seed = _get_entropy_source(os.getpid()).getrandbits(63) if ids is None else 0
    else:
        check_seed("seed", seed)

    def build_plan(image_count: int) -> Plan:
        sample_ids = check_ids(ids, image_count)
        plan = build_level_plan(*encode_levels(mixture, levels, sample_ids, int(seed)), sample_ids, int(seed))
        if mixture.changes_size and not plan.is_degradation_only:
            raise InputError(f"{degradation} shrinks images, so each needs a level; got None")
        return plan

    if not isinstance(images, list | tuple):
        return _render_images(images, engine, lambda pixels: build_plan(len(pixels)))[0]
    slices = _get_item_slices(images)
    plan = build_plan(slices[-1].stop if slices else 0)

    def degrade_item(item: Any, positions: slice) -> Any:
        return _render_images(
            item, engine, lambda pixels: plan[positions].set_sources(np.arange(len(pixels)))
        )[0]

    results = map(degrade_item, images, slices)
    return cast(Any, list(results) if isinstance(images, list) else tuple(results))


def check_ids(ids: Any, count: int) -> np.ndarray:
    """Validate `ids` and return them as `count` int64 values. None gives 0 to `count` - 1."""
    if ids is None:
        return np.arange(count)
    id_array = np.asarray(ids.cpu() if isinstance(ids, torch.Tensor) else ids)
    if id_array.ndim > 1 or id_array.size != count or (count and id_array.dtype.kind not in "iu"):
        raise InputError(
            f"ids must be {count} integers, one for each image, not {id_array.dtype} {id_array.shape}"
        )
    return id_array.astype(np.int64).ravel()


class Augment:
    """A training augmentation: flip, degrade, apply a box, then pad with black and crop.

    Args:
        degradation: A degradation, chain or mixture. One that changes the image size needs a `Loader`.
        method: A preset of `share_degraded`, `clean_box`, `degraded_box` and `box_prob`.
        seed: The random seed. Default: drawn from torch's generator, or 0 in a `Loader`.
        flip: Whether to flip half of the images horizontally.
        pad: The padding in pixels before the random crop.
        levels: The levels to draw from uniformly; severities for a chain or mixture. Default: the grid.
        share_degraded: The probability that an image is degraded. Default: the preset's.
        clean_box: The box operation on clean images. Default: the preset's.
        degraded_box: The box operation on degraded images. Default: the preset's.
        box_prob: The probability of the box operation. Default: the preset's.
        cutout: The side of a cutout box in pixels.
        engine: "fused" or "dali".
    """

    def __init__(
        self,
        degradation: str = "jpeg",
        method: str = "erase-cutblur",
        *,
        seed: int | None = None,
        flip: bool = True,
        pad: int = 4,
        levels: Iterable[float] | None = None,
        share_degraded: float | None = None,
        clean_box: str | None = None,
        degraded_box: str | None = None,
        box_prob: float | None = None,
        cutout: int | None = None,
        engine: str = "fused",
    ) -> None:
        check_seed("seed", 0 if seed is None else seed)
        check_integer("pad", pad, 0, 1 << 16)
        _get_engine(engine, os.getpid())
        mixture = resolve_mixture(degradation)
        grids = mixture.get_grids(levels)
        self.degradation = degradation
        self.levels: Any = grids[0] if len(grids) == 1 else grids
        self.method = find_method(
            method,
            share_degraded=share_degraded,
            clean_box=clean_box,
            degraded_box=degraded_box,
            box_prob=box_prob,
            cutout=cutout,
        )
        self.seed = int(seed or 0)
        # Two objects with no seed must differ, so that two views of an image are independent.
        self._sampling_seed = _draw_seed() if seed is None else self.seed
        self._is_seeded = seed is not None
        self.flip = bool(flip)
        self.pad = int(pad)
        self.engine = engine
        self.table = build_mixture_table(mixture, grids)
        self._creator_pid = os.getpid()
        self._call_count = 0

    def __call__(self, images: Any, *targets: Any, ids: Any = None, epoch: int = 0) -> Any:
        """Augment uint8 images, or floats from 0 to 1, whose gradient passes straight through.

        Args:
            images: An image, a batch, a list of images, or a tuple or dict that contains them.
            *targets: Labels, which pass through, or torchvision boxes and masks, which follow their image.
            ids: One integer per image. With `ids`, a result depends only on (seed, epoch, id).
            epoch: The epoch number.

        Returns:
            The input's structure with augmented images; a tuple if there are `targets`.
        """
        check_seed("epoch", epoch)
        if self.table.changes_size:
            resolve_mixture(self.degradation).check_keeps_size()
        epoch_key = self.draw_epoch_key(epoch) if ids is None else int(epoch)

        def transform_batch(batch: Any, batch_ids: Any) -> tuple[Any, np.ndarray]:
            def build_plan(pixels: ImageBatch) -> Plan:
                sizes = np.array([pixels.shape[1:3]])
                return self.plan(
                    check_ids(batch_ids, len(pixels)), epoch_key, sizes, seed=self._sampling_seed
                )

            return _render_images(batch, self.engine, build_plan)

        def transform_list(items: list[Any]) -> list[tuple[Any, np.ndarray]]:
            slices = _get_item_slices(items)
            all_ids = check_ids(ids, slices[-1].stop)
            return list(map(transform_batch, items, (all_ids[positions] for positions in slices)))

        if not targets and not isinstance(images, tuple | list | Mapping):
            return transform_batch(images, ids)[0]
        sample = (images, *targets) if targets else dict(images) if isinstance(images, UserDict) else images
        return transform_sample(sample, transform_list, self.flip or self.pad > 0)

    def plan(
        self,
        ids: np.ndarray,
        epoch: int,
        sizes: np.ndarray,
        padded: bool = True,
        mean: Sequence[float] = _GRAY,
        seed: int | None = None,
    ) -> Plan:
        return sample_training_plan(
            self.table,
            self.method,
            ids,
            sizes,
            seed=self.seed if seed is None else seed,
            epoch=epoch,
            flip=self.flip,
            pad=self.pad if padded else 0,
            mean=mean,
        )

    def draw_epoch_key(self, epoch: int) -> int:
        """Return a replacement for `epoch` that is unique to this call, worker and rank."""
        self._call_count += 1
        worker = torch.utils.data.get_worker_info()
        if worker is None and os.getpid() != self._creator_pid:
            return _get_entropy_source(os.getpid()).getrandbits(63)
        # torch gives each worker a new seed for each epoch, and repeats them under manual_seed.
        worker_key = (-2 if worker is None else worker.seed, int(os.environ.get("RANK", 0)))
        return (
            hash((*worker_key, int(epoch), self._call_count if self._is_seeded else _draw_seed())) & MAX_SEED
        )

    def __repr__(self) -> str:
        settings = f"seed={self.seed}, flip={self.flip}, pad={self.pad}"
        return f"Augment({self.degradation!r}, {self.method}, {settings})"
