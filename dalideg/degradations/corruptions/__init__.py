"""The corruptions of Hendrycks and Dietterich (2019). Results round down, as in the original code."""

import numpy as np

from dalideg.base.errors import InputError
from dalideg.degradations.corruptions import blurs, digital, noises, spatter, weather
from dalideg.degradations.corruptions.constants import IMAGENET_C, get_severity_constants
from dalideg.kernels.dispatch import apply_level
from dalideg.kernels.families.jpeg.tables import build_jpeg_rows
from dalideg.kernels.ragged import RaggedBatch

MAX_SIDE = 8192
IMAGENET_C_JPEG_QUALITY = 85  # of the JPEG files that ImageNet-C was released as

# In the published order. Each takes equal-size images, random keys, the profile, and its constants.
CORRUPTIONS = {
    function.__name__: function
    for function in (
        noises.gaussian_noise,
        noises.shot_noise,
        noises.impulse_noise,
        blurs.defocus_blur,
        blurs.glass_blur,
        blurs.motion_blur,
        blurs.zoom_blur,
        weather.snow,
        weather.frost,
        weather.fog,
        digital.brightness,
        digital.contrast,
        digital.elastic_transform,
        digital.pixelate,
        digital.jpeg_compression,
        noises.speckle_noise,
        blurs.gaussian_blur,
        spatter.spatter,
        digital.saturate,
    )
}
STANDARD_CORRUPTIONS = tuple(CORRUPTIONS)[:15]


def apply_corruption(
    profile: str, name: str, images: RaggedBatch, severities: np.ndarray, keys: np.ndarray
) -> RaggedBatch:
    """Apply corruption `name` of `profile` to equal-size images that all have the same severity."""
    if images.sizes[0].max() > MAX_SIDE:
        raise InputError(
            f"{profile}/{name} takes images of up to {MAX_SIDE:,} px a side, not {images.sizes.max():,}"
        )
    function = CORRUPTIONS[name]
    out = function(images, keys, profile, *get_severity_constants(profile, name, int(severities[0])))
    return (
        apply_level(out, build_jpeg_rows(np.array([IMAGENET_C_JPEG_QUALITY])), keys)
        if profile == IMAGENET_C
        else out
    )
