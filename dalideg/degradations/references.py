"""Per-image reference implementations of the degradations of Endo (2024), in Pillow, SciPy and NumPy."""

import io
from functools import cache

import numpy as np
from PIL import Image
from scipy.ndimage import gaussian_filter


@cache
def _get_generator() -> np.random.Generator:
    return np.random.default_rng(0)


def degrade(name: str, image: np.ndarray, level: float) -> np.ndarray:
    """Apply jpeg, blur, noise or salt-pepper to one uint8 (H, W, 3) image."""
    if name == "jpeg":
        file = io.BytesIO()
        Image.fromarray(image).save(file, "JPEG", quality=int(level))
        return np.asarray(Image.open(file))
    if name == "blur":
        blurred = gaussian_filter(image.astype(float), (level, level, 0), truncate=3, mode="nearest")
        return np.rint(blurred).astype(np.uint8)
    if name == "noise":
        return np.rint(image + _get_generator().normal(0, level, image.shape)).clip(0, 255).astype(np.uint8)
    uniforms = _get_generator().random(image.shape)
    return np.where(uniforms < level, (uniforms < level / 2) * np.uint8(255), image)
