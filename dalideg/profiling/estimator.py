"""The estimator of blur and noise: a small network over tile features, fitted on degraded clean images."""

from collections.abc import Iterator
from contextlib import closing
from itertools import batched

import numpy as np
import torch
from torch import nn

from dalideg.base.errors import InputError
from dalideg.base.progress import track_progress
from dalideg.degradations.camera import resize_like_pillow
from dalideg.engines.pixels import ImageBatch, to_channels_last
from dalideg.kernels.ragged import RaggedBatch
from dalideg.kernels.resize import tables
from dalideg.loading.augment import degrade
from dalideg.loading.cache import ImageCache
from dalideg.profiling.features import compute_block_magnitudes, compute_tile_features, convert_to_planes
from dalideg.profiling.tiles import align_tiles, sample_tiles

BLUR_RANGE = (0.3, 6.0)
NOISE_RANGE = (1.0, 60.0)
VARIANT_COUNT = 8  # degraded versions of each crop
MAX_CROP_SIDE = 352
MIN_DOWNSCALE_RATIO = 1.25  # an image nearer to the production size is not resampled
EPOCH_COUNT = 24
BATCH_SIZE = 128
_HIDDEN_SIZE = 64
_LEVEL_UNITS = (1.0, 10.0)  # the blur and the noise that weigh equally in the loss


class LevelEstimator(nn.Module):
    """Encodes each tile, pools over the tiles, and regresses the sigmas of the blur and of the noise."""

    feature_mean: torch.Tensor
    whitening: torch.Tensor
    level_units: torch.Tensor

    def __init__(self, features: torch.Tensor) -> None:
        """Create an untrained network that whitens its inputs with the statistics of `features`."""
        super().__init__()
        rows = features.flatten(0, 1).double()
        variances, directions = torch.linalg.eigh(rows.T.cov())
        self.register_buffer("feature_mean", rows.mean(0).float())
        self.register_buffer("whitening", (directions / (variances + 0.01).sqrt()).float())
        self.register_buffer("level_units", torch.tensor(_LEVEL_UNITS))
        self.quality_encoder = nn.Linear(2, _HIDDEN_SIZE)
        self.tile_encoder = nn.Linear(rows.shape[1], _HIDDEN_SIZE)
        self.tile_layers = nn.Sequential(nn.ReLU(), nn.Linear(_HIDDEN_SIZE, _HIDDEN_SIZE), nn.ReLU())
        self.head = nn.Sequential(
            nn.Linear(2 * _HIDDEN_SIZE, 2 * _HIDDEN_SIZE),
            nn.SiLU(),
            nn.Linear(2 * _HIDDEN_SIZE, _HIDDEN_SIZE),
            nn.SiLU(),
            nn.Linear(_HIDDEN_SIZE, len(_LEVEL_UNITS)),
        )

    def forward(self, features: torch.Tensor, qualities: torch.Tensor) -> torch.Tensor:
        """Return (blur, noise) per image, unclamped. `qualities` is NaN for an image without JPEG."""
        qualities = qualities.nan_to_num(100)
        context = self.quality_encoder(torch.stack([(qualities / 50).log(), qualities / 25 - 2], 1))
        weight = self.tile_encoder.weight @ self.whitening.T
        offset = self.tile_encoder.bias - weight @ self.feature_mean + context
        tiles = self.tile_layers(features @ weight.T + offset[:, None])
        return self.head(torch.cat([tiles.mean(1), tiles.max(1).values], 1)) * self.level_units


def _sample_levels(generator: np.random.Generator) -> np.ndarray:
    """Return VARIANT_COUNT rows of (blur, noise, quality). An absent step is 0, 0 or NaN."""
    fractions = generator.random((3, VARIANT_COUNT))
    blur, noise = (
        low + (high - low) * fraction**2
        for (low, high), fraction in zip((BLUR_RANGE, NOISE_RANGE), fractions, strict=False)
    )
    levels = np.column_stack([blur, noise, np.rint(3 + 95 * fractions[2])])
    return np.where(generator.random(levels.shape) < (0.6, 0.55, 0.7), levels, (0, 0, np.nan))


def _sample_crop(image: ImageBatch, short_side: int, generator: np.random.Generator) -> ImageBatch:
    """Downscale `image` to the production `short_side`, since that sharpens it, and crop it at random."""
    size = np.array([image.shape[:2]])
    if size.min() > MIN_DOWNSCALE_RATIO * short_side:
        sizes = np.rint(size * short_side / size.min()).astype(np.int64)
        image = resize_like_pillow(RaggedBatch.from_images(image[None]), sizes, tables.BICUBIC)[0]
    top, left = (16 * generator.integers(max(side - MAX_CROP_SIDE, 0) // 16 + 1) for side in image.shape[:2])
    return image[top : top + MAX_CROP_SIDE, left : left + MAX_CROP_SIDE]


def _generate_examples(
    reference: ImageCache, short_sides: np.ndarray, tile_count: int, crop_count: int, seed: int
) -> Iterator[tuple[torch.Tensor, np.ndarray]]:
    """Yield the tiles and the levels of the variants of about `crop_count` crops."""
    generator = np.random.default_rng(seed)
    ids = np.sort(generator.permutation(len(reference.split))[:crop_count])
    with closing(reference.iterate_decoded([ids])) as decoded_batches:
        for image in (image for decoded in decoded_batches for image in decoded.images):
            for short_side in generator.choice(short_sides, round(crop_count / len(ids))):
                crop = torch.as_tensor(_sample_crop(image, short_side, generator))
                variants = to_channels_last(crop.expand(VARIANT_COUNT, -1, -1, -1).contiguous())
                levels = _sample_levels(generator)
                variants = degrade(variants, "blur+noise", levels[:, :2], seed=int(generator.integers(2**62)))
                qualities = [None if np.isnan(quality) else quality for quality in levels[:, 2]]
                variants = degrade(variants, "jpeg", qualities)
                yield sample_tiles(variants.permute(0, 2, 3, 1), tile_count), levels


def build_training_set(
    reference: ImageCache, short_sides: np.ndarray, tile_count: int, example_count: int, seed: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the tile features and the (blur, noise, quality) of about `example_count` degraded crops."""
    examples = _generate_examples(
        reference, short_sides, tile_count, -(-example_count // VARIANT_COUNT), seed
    )
    crops_per_batch = 64 if reference.device.type == "cuda" else max(32 // tile_count, 1)
    features, levels = [], []
    with track_progress("Degrading the reference images", example_count) as advance:
        for batch in batched(examples, crops_per_batch):
            planes = convert_to_planes(align_tiles(torch.cat([tiles for tiles, _ in batch])))
            features.append(compute_tile_features(planes, compute_block_magnitudes(planes[0])))
            levels += [crop_levels for _, crop_levels in batch]
            advance(len(features[-1]))
    if not features:
        raise InputError("none of the sampled reference images can be decoded")
    return torch.cat(features), torch.tensor(np.concatenate(levels), device=reference.device).float()


def fit_estimator(features: torch.Tensor, levels: torch.Tensor, seed: int) -> LevelEstimator:
    """Fit a new estimator with an L1 loss, so that it predicts the median level that fits an image."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        estimator = LevelEstimator(features[:: len(features) // 2000 + 1]).to(features.device)
        orders = [torch.randperm(len(features)).to(features.device) for _ in range(EPOCH_COUNT)]
    batches = [indices for order in orders for indices in order.split(BATCH_SIZE)]
    optimizer = torch.optim.AdamW(estimator.parameters(), weight_decay=0.05, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, len(batches), pct_start=0.1)
    with track_progress("Fitting the estimator", len(batches), "steps") as advance, torch.enable_grad():
        for indices in batches:
            targets = levels[indices]
            estimates = estimator(features[indices], targets[:, 2])
            # A negative estimate of an absent step is correct.
            errors = torch.where(targets[:, :2] > 0, estimates - targets[:, :2], estimates.relu())
            optimizer.zero_grad()
            (errors.abs() / estimator.level_units).mean().backward()
            optimizer.step()
            schedule.step()
            advance()
    return estimator.requires_grad_(False)
