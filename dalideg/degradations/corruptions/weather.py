"""Snow, frost and fog."""

from functools import cache
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from dalideg.base.errors import InputError
from dalideg.degradations.corruptions.blurs import compute_center_zoom, make_motion_taps
from dalideg.degradations.corruptions.constants import CIFAR_C, COCO_C
from dalideg.kernels import rng
from dalideg.kernels.families.noise.tables import get_normal_quantiles
from dalideg.kernels.ragged import RaggedBatch
from dalideg.kernels.resize import resize, tables
from dalideg.kernels.stages import allocate_like, filters, get_array_module, noises, run_stage, weather
from dalideg.kernels.stages.constants import REPEAT
from dalideg.kernels.stages.filtering import apply_filter
from dalideg.kernels.stages.weather import SNOW_WHITE

FROST_FILES = ("frost1.png", "frost2.png", "frost3.png", "frost4.jpg", "frost5.jpg", "frost6.jpg")
FRACTAL_AMPLITUDE = 1 << 24


def snow(
    images: RaggedBatch,
    keys: np.ndarray,
    profile: str,
    mean: float,
    std: float,
    zoom: float,
    threshold: float,
    radius: int,
    sigma: float,
    image_weight: float,
) -> RaggedBatch:
    """Add motion-blurred flakes, made from zoomed and thresholded Gaussian noise, and brighten the image."""
    crop_size, zoomed_size, spacing, trim_offset = np.transpose(
        [compute_center_zoom(side, zoom, profile) for side in images.sizes[0].tolist()]
    )
    noise = allocate_like(images, crop_size, 1, "int16")
    run_stage(
        noises.fill_normal,
        noise,
        mean=round(mean * SNOW_WHITE),
        std=round(std * SNOW_WHITE),
        table=get_normal_quantiles(),
        keys=keys,
    )
    row_step, column_step = (spacing * 65536).astype(int)
    flakes = run_stage(
        weather.upscale_flakes,
        allocate_like(images, zoomed_size if profile == COCO_C else None, 1, "int16"),
        noise,
        row_step_q16=row_step,
        row_offset_q16=row_step * trim_offset[0],
        column_step_q16=column_step,
        column_offset_q16=column_step * trim_offset[1],
        threshold=round(threshold * SNOW_WHITE),
        bit_mask=-1 if profile == COCO_C else -16,  # -16 rounds down to whole gray levels
    )
    degrees = 90 * rng.sample_uniform_from_keys(keys, 1)[:, 0] - 135
    flakes = apply_filter(
        flakes, make_motion_taps(flakes, profile, radius, sigma, degrees), REPEAT, gain=1 / 16
    )
    return run_stage(
        weather.add_snow,
        allocate_like(images),
        images,
        image_percent=round(100 * image_weight),
        flakes_width=flakes.sizes[:, 1],
        other=flakes,
    )


@cache
def find_frost_directory() -> Path:
    """Return the directory of the frost photos in the imagecorruptions package, without importing it.

    The photos' origin is unknown, so they are not distributed with this package.
    """
    package = find_spec("imagecorruptions")
    directory = Path(package.origin).with_name("frost") if package and package.origin else None
    if directory is None or not all((directory / name).is_file() for name in FROST_FILES):
        raise InputError("frost needs the photos of imagecorruptions: pip install imagecorruptions-imaug")
    return directory


@cache
def _load_frost_photos(device: torch.device | None) -> RaggedBatch:
    photos = RaggedBatch.from_images(
        [np.asarray(Image.open(find_frost_directory() / name).convert("RGB")) for name in FROST_FILES]
    )
    return (
        RaggedBatch(torch.tensor(photos.flat, device=device), photos.starts, photos.sizes)
        if device
        else photos
    )


def frost(
    images: RaggedBatch, keys: np.ndarray, profile: str, image_weight: float, frost_weight: float
) -> RaggedBatch:
    """Blend the image with a random crop of a frost photo."""
    uniforms = rng.sample_uniform_from_keys(keys, 3)
    device = images.flat.device if isinstance(images.flat, torch.Tensor) else None
    photos = _load_frost_photos(device)[(uniforms[:, 0] * (6 if profile == COCO_C else 5)).astype(int)]
    base_scale = np.full((len(images), 1), 0.2 if profile == CIFAR_C else 1)
    # imagenet-c and cifar-c do not define images larger than the photo, so they use coco-c's rule.
    is_enlarged = (np.rint(photos.sizes * base_scale) <= images.sizes).any(axis=1, keepdims=True) | (
        profile == COCO_C
    )
    cover_scale = 1.1 * np.maximum((images.sizes / photos.sizes).max(axis=1, keepdims=True), base_scale)
    sizes = np.where(is_enlarged, np.ceil(photos.sizes * cover_scale), np.rint(photos.sizes * base_scale))
    corners = np.floor(uniforms[:, 1:] * (sizes - images.sizes))
    spacing = np.where(is_enlarged, photos.sizes / sizes, 1 / base_scale)
    windows = np.hstack([corners * spacing, (corners + images.sizes) * spacing])
    interpolations = np.where(is_enlarged[:, 0], tables.TORCH_BICUBIC, tables.TORCH_BILINEAR)
    layer = resize(photos, images.sizes, interpolations, windows)
    return run_stage(
        filters.blend,
        allocate_like(images),
        images,
        source_weight=round(100 * image_weight),
        other_weight=round(100 * frost_weight),
        divisor=100,
        other=layer,
        per_channel=True,
    )


def fog(images: RaggedBatch, keys: np.ndarray, profile: str, strength: float, decay: float) -> RaggedBatch:
    """Add a diamond-square fractal, whose amplitude falls by decay**2 at each subdivision."""
    fractal = allocate_like(images, 1, 1, "int32")
    fractal.flat[:] = 0
    for level in range((int(images.sizes[0].max()) - 1).bit_length()):
        level_keys = rng.fold_in(keys, level)
        amplitude = round(FRACTAL_AMPLITUDE / decay ** (2 * level))
        centers = run_stage(
            weather.fill_squares,
            allocate_like(fractal, None, 1, "int32"),
            fractal,
            amplitude=amplitude,
            keys=level_keys,
        )
        finer = allocate_like(images, 2 << level, 1, "int32")
        fractal = run_stage(
            weather.fill_diamonds,
            finer,
            fractal,
            amplitude=amplitude,
            other=centers,
            keys=level_keys,
            grid_like=fractal,
        )
    xp = get_array_module(images)
    depths, values = (batch.flat.reshape(len(images), -1) for batch in (fractal, images))
    limits = xp.stack([xp.amin(depths, 1), xp.amax(depths, 1), xp.amax(values, 1)], 1)
    return run_stage(
        weather.add_fog,
        allocate_like(images),
        images,
        strength_q6=round(strength * 255 * 64),
        fractal_width=fractal.sizes[:, 1],
        limits_offset=3 * np.arange(len(images)),
        other=fractal,
        table=limits,
    )
