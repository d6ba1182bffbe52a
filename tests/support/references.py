"""Independent reference implementations, and generated test images."""

import io

import numpy as np
from PIL import Image
from scipy import ndimage, signal

from dalideg.kernels import layout

BASIC_DEGRADATIONS = ["jpeg", "blur", "noise", "salt-pepper"]
VARIANT_DEGRADATIONS = ["mono-noise", "mono-salt-pepper", "motion-blur", "window-blur"]


def apply_pillow_jpeg(image, quality):
    buffer = io.BytesIO()
    Image.fromarray(np.ascontiguousarray(image)).save(buffer, "JPEG", quality=int(quality))
    return np.asarray(Image.open(buffer))


def apply_scipy_blur(image, sigma):
    return ndimage.gaussian_filter(image.astype(float), (sigma, sigma, 0), truncate=3, mode="nearest")


def apply_opencv_blur(name, image, size):
    import cv2

    if name == "motion-blur":
        return cv2.blur(image.astype(float), (size, 1), borderType=cv2.BORDER_CONSTANT)
    taps = cv2.getGaussianKernel(size, 0.3 * ((size - 1) / 2 - 1) + 0.8)
    return cv2.sepFilter2D(image.astype(float), -1, taps, taps, borderType=cv2.BORDER_CONSTANT)


def apply_pillow_resize(image, size, window, interpolation="bilinear"):
    """Resize horizontally, then vertically. Pillow's default order depends on its version and scales."""
    (top, left, bottom, right), resample = window, Image.Resampling[interpolation.upper()]
    horizontal_pass = Image.fromarray(image).resize(
        (size[1], len(image)), resample, (left, 0, right, len(image))
    )
    return np.asarray(horizontal_pass.resize(size[::-1], resample, (0, top, size[1], bottom)))


def generate_images(count, height, width, seed=0):
    """Return images that cycle through photo-like, uniform noise and binary noise (the DCT's worst case)."""
    rng = np.random.default_rng(seed)
    images = rng.integers(0, 256, (count, height, width, 3), dtype=np.uint8)
    smooth = ndimage.gaussian_filter(images[::3].astype(float), (0, 2, 2, 0))
    images[::3] = (128 + 6 * (smooth - 128) + rng.normal(0, 4, smooth.shape)).clip(0, 255)
    images[2::3] = (images[2::3] > 127) * 255
    return images


def apply_plan_row(image, row, degrade):
    """Apply one plan row in training order: flip, degrade the whole image, fill the box, pad and crop."""
    clean = image[:, ::-1] if row[layout.FLIP] else image
    fills = {layout.CLEAN: clean, layout.DEGRADED: degrade(clean), layout.ERASED: np.empty_like(clean)}
    fills[layout.ERASED][:] = list(int(row[layout.COLOR]).to_bytes(3, "little"))
    out = fills[row[layout.OUTSIDE]].copy()
    box = np.s_[row[layout.TOP] : row[layout.BOTTOM], row[layout.LEFT] : row[layout.RIGHT]]
    out[box] = fills[row[layout.INSIDE]][box]
    pad = max(abs(row[layout.SHIFT_Y]), abs(row[layout.SHIFT_X]))
    top, left = pad + row[layout.SHIFT_Y], pad + row[layout.SHIFT_X]
    return np.pad(out, ((pad, pad), (pad, pad), (0, 0)))[top : top + len(out), left : left + out.shape[1]]


def generate_color_classes(count, size=16, classes=3, seed=0):
    """Return images and labels that are learned in a few steps: each class has brighter channels."""
    labels = np.arange(count) % classes
    offsets = ((labels[:, None] + 1) >> np.arange(3) & 1) * 100 + (labels[:, None] // 7) * 50
    noise = np.random.default_rng(seed).integers(0, 100, (count, size, size, 3))
    return (noise + offsets[:, None, None]).astype(np.uint8), labels


def save_class_directories(root, images, names, suffix=".png"):
    """Save each image in the subdirectory of `root` that `names` gives for it. Return the paths."""
    paths = [root / str(name) / f"{index:04}{suffix}" for index, name in enumerate(names)]
    for path, image in zip(paths, images, strict=True):
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(path)
    return paths


def compute_reference_ssim(first, second, taps, data_range, with_brightness=True):
    """Return the SSIM (Wang et al. 2004) of two (C, H, W) images, over valid windows."""
    window = np.outer(taps, taps)[None] / np.sum(taps) ** 2

    def compute_local_mean(values):
        return signal.correlate(values.astype(float), window, "valid")

    mean_first, mean_second, c1, c2 = (
        compute_local_mean(first),
        compute_local_mean(second),
        (0.01 * data_range) ** 2,
        (0.03 * data_range) ** 2,
    )
    variance_sum, covariance = (
        compute_local_mean(first * first)
        + compute_local_mean(second * second)
        - mean_first * mean_first
        - mean_second * mean_second,
        compute_local_mean(first * second) - mean_first * mean_second,
    )
    luminance = (
        (2 * mean_first * mean_second + c1) / (mean_first * mean_first + mean_second * mean_second + c1)
        if with_brightness
        else 1
    )
    return (luminance * (2 * covariance + c2) / (variance_sum + c2)).mean()


def apply_matlab_imresize(image, scale):
    """Apply MATLAB's bicubic resize, without rounding, as two matrix products."""

    def build_matrix(side):
        stretch = max(1 / scale, 1)
        positions = np.arange(-4 * side, 5 * side)
        x = np.abs(positions - ((np.arange(round(side * scale))[:, None] + 0.5) / scale - 0.5)) / stretch
        weights = np.where(
            x <= 1, 1.5 * x**3 - 2.5 * x**2 + 1, (-0.5 * x**3 + 2.5 * x**2 - 4 * x + 2) * (x < 2)
        )
        return (
            weights
            / weights.sum(1, keepdims=True)
            @ np.pad(np.eye(side), ((4 * side,) * 2, (0, 0)), "symmetric")
        )

    return np.einsum(
        "ay,yxc,bx->abc", build_matrix(image.shape[0]), image, build_matrix(image.shape[1]), optimize=True
    ).clip(0, 255)
