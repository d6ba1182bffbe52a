"""`PatchLoader`: aligned, augmented and degraded patches of inputs and targets."""

from collections.abc import Generator
from typing import Any

import numpy as np
import torch

from dalideg.base.threads import parallel_map
from dalideg.data.decoder import BadFiles
from dalideg.data.encoded_image import DecodeError
from dalideg.data.split import Split
from dalideg.degradations.levels import LevelTable
from dalideg.degradations.methods import Method
from dalideg.degradations.plan import Plan, build_clean_plan, sample_training_plan
from dalideg.engines import composite_degraded, create_engine
from dalideg.engines.pixels import Normalization, to_channels_last, to_device
from dalideg.kernels import rng
from dalideg.kernels.layout import DEGRADED
from dalideg.kernels.native import as_read_only, round_up
from dalideg.loading.batches import Batch, BatchLoader
from dalideg.loading.cache import SampleCache
from dalideg.loading.pipeline import add_path_to_errors
from dalideg.loading.resize import crop_windows
from dalideg.runs.settings import TrainSettings
from dalideg.tasks.restore.pairs import Pair, Pairs
from dalideg.tasks.restore.patch_kernel import copy_patch
from dalideg.tasks.restore.tensors import pack_mosaics, pixel_unshuffle

UNIT_NORMALIZATION = Normalization((0, 0, 0), (1, 1, 1))

TEST_PATCHES = 4  # per image


def mixes_in_targets(method: Method) -> bool:
    """Return whether `method` can put target pixels into an input."""
    return method.share_degraded != 1 or (method.degraded_box == "cutblur" and method.box_prob > 0)


class PatchLoader(BatchLoader):
    """Yield float32 (inputs, targets) in [0, 1]. Patches vary between epochs only if `training`."""

    bad_files: BadFiles

    def __init__(
        self,
        pairs: Pairs,
        split: Split,
        settings: TrainSettings,
        side: int,
        table: LevelTable,
        method: Method,
        training: bool,
        cache_gb: float,
        batch_size: int,
        device: torch.device,
        rank: int = 0,
        world_size: int = 1,
        allow_empty: bool = False,
    ) -> None:
        self._patches_per_image, seed = (
            (settings.data.patches, settings.run.seed) if training else (TEST_PATCHES, 0)
        )
        super().__init__(
            len(split) * self._patches_per_image,
            batch_size,
            training,
            seed,
            device,
            rank,
            world_size,
            allow_empty,
        )
        self.split = split
        self.bad_files = BadFiles(settings.data.on_bad)
        self._pairs = pairs
        self._raw_white = settings.data.raw_white
        self._side = side
        self._table = table
        self._method = method
        # An input is downscaled by _input_stride before it is cropped, and by _chain_scale in the engine.
        self._chain_scale = pairs.scale if pairs.defers_downscale else 1
        self._input_stride = 1 if pairs.is_raw else pairs.scale // self._chain_scale
        self._margin = round_up(table.radius, self._chain_scale)
        self._orientation_count = 8 if training and settings.data.flip is not False else 1
        # An engine reuses buffers only for one batch shape, so targets use a second engine.
        self._engine = create_engine(settings.degradation.engine)
        self._target_engine = create_engine(settings.degradation.engine)
        self._cache = SampleCache(self._load_images, len(split), cache_gb, world_size)

    def _load_images(self, index: int) -> tuple[np.ndarray, ...] | None:
        """Return a pair's input and target, or one image if they are the same. A skipped file gives None."""
        try:
            pair = self._pairs.load(self.split, index, self._raw_white)
        except DecodeError as error:
            self.bad_files.record(str(error.path), error.reason)
            return None
        return (pair.input,) if pair.input is pair.target else pair

    def _sample_patches(self, ids: np.ndarray, epoch: int) -> tuple[np.ndarray, ...]:
        """Return the valid ids, the targets, the inputs with a margin, and each patch's offset in its input.

        The margin stops at the image's edge, so that a blurred patch equals a patch of the blurred image.
        """
        side = self._side
        scale = self._pairs.scale
        is_raw = self._pairs.is_raw
        draws = rng.sample_uniform(ids, 3, self._seed, rng.WINDOW, epoch).tolist()
        stride = self._input_stride
        padded_side = side // stride + 2 * self._margin
        targets = np.empty((len(ids), side, side, 3), np.uint8)
        corners = np.zeros((len(ids), 2), int)
        inputs = np.empty(
            (len(ids), padded_side, padded_side, 1 if is_raw else 3), np.uint16 if is_raw else np.uint8
        )

        def crop_sample(sample: int) -> bool:
            if (images := self._cache[int(ids[sample]) // self._patches_per_image]) is None:
                return False
            pair = Pair(images[0], images[-1])
            orientation = int(draws[sample][2] * self._orientation_count)
            starts = []
            padded_starts = []
            for axis in range(2):
                flipped = orientation >> axis & 1
                max_offset = max(pair.target.shape[axis] - side, 0) // scale
                # A flipped mosaic keeps its pattern if it is offset by one pixel (Liu et al. 2019).
                start = scale * int(draws[sample][axis] * (max_offset + 1)) + is_raw * flipped
                inset = min(
                    max(self._margin, start // stride + padded_side - pair.input.shape[axis]),
                    start // stride,
                    2 * self._margin,
                )
                corners[sample, axis ^ orientation >> 2] = 2 * self._margin - inset if flipped else inset
                starts.append(start)
                padded_starts.append(start // stride - inset)
            copy_patch(
                as_read_only(pair.target), starts[0], starts[1], orientation, not is_raw, targets[sample]
            )
            input_bytes = as_read_only(pair.input.view(np.uint8))
            out = inputs[sample].view(np.uint8)
            copy_patch(input_bytes, padded_starts[0], padded_starts[1], orientation, not is_raw, out)
            return True

        # Threads help only if samples are decoded. A copy alone is dominated by the GIL.
        results = (
            list(map(crop_sample, range(len(ids))))
            if self._cache.is_in_memory
            else parallel_map(crop_sample, len(ids))
        )
        is_valid = np.array(results, bool)
        parts = (ids, targets, inputs, corners)
        return parts if is_valid.all() else tuple(part[is_valid] for part in parts)

    def _render(self, groups: list[np.ndarray], epoch: int, clean: bool) -> Generator[Batch, None, None]:
        epoch = epoch if self.shuffle else 0
        for group in groups:
            ids, patches, inputs, corners = self._sample_patches(group, epoch)
            targets = to_device(patches, self.device)
            if self._pairs.is_raw:
                plan = build_clean_plan(ids)
                x = pack_mosaics(inputs, self._raw_white, self.device)
            else:
                plan = self._sample_plan(ids, epoch)
                with add_path_to_errors(self.split, self._patches_per_image):
                    x = self._degrade_inputs(to_device(inputs, self.device), corners, targets, plan)
            y = to_channels_last(
                self._target_engine.render(targets, build_clean_plan(ids), UNIT_NORMALIZATION)
            )
            yield Batch(x, y, ids, plan, y if clean else None)

    def _sample_plan(self, ids: np.ndarray, epoch: int) -> Plan:
        side = self._side if mixes_in_targets(self._method) else self._side // self._pairs.scale
        sizes = np.array([[side, side]])
        return sample_training_plan(
            self._table,
            self._method,
            ids,
            sizes,
            seed=self._seed,
            epoch=epoch,
            flip=False,
            pad=0,
            mean=(0.5,) * 3,
        )

    def _degrade_inputs(self, inputs: Any, corners: np.ndarray, targets: Any, plan: Plan) -> torch.Tensor:
        mixes_targets = mixes_in_targets(self._method)
        input_side = self._side // self._pairs.scale
        upsampling = self._pairs.scale if mixes_targets else 1
        if not mixes_targets and not self._margin and self._chain_scale == 1:
            return to_channels_last(self._engine.render(inputs, plan, UNIT_NORMALIZATION))
        selected = np.flatnonzero(plan.uses_fill(DEGRADED))
        degraded: Any = self._engine.render(
            inputs, plan[selected].to_degradation_only().set_sources(selected)
        )
        if not len(selected):
            degraded = degraded[:, :input_side, :input_side]
        degraded = crop_windows(
            degraded,
            np.arange(len(selected)),
            corners[selected] // self._chain_scale,
            (input_side, input_side),
        )
        repeat: Any = np.repeat if isinstance(degraded, np.ndarray) else torch.repeat_interleave
        degraded = repeat(repeat(degraded, upsampling, 1), upsampling, 2)
        return pixel_unshuffle(
            composite_degraded(
                self._engine, targets if mixes_targets else degraded, degraded, plan, UNIT_NORMALIZATION
            ),
            upsampling,
        )
