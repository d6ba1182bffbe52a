"""Real-ESRGAN's published degradation in plain torch: a benchmark baseline and the tests' reference."""

import math

import numpy as np
import torch
from scipy.special import j1
from torch.nn import functional

from dalideg.degradations.real_esrgan import DEFAULT_CONSTANTS
from dalideg.kernels import layout
from dalideg.kernels.families.jpeg.tables import build_jpeg_rows

_TO_YCC = torch.tensor([[0.299, 0.587, 0.114], [-0.168736, -0.331264, 0.5], [0.5, -0.418688, -0.081312]])
_DCT = torch.cos((2 * torch.arange(8) + 1) * torch.arange(8)[:, None] * math.pi / 16) / 2
_DCT[0] /= math.sqrt(2)
_MODES = ["area", "bilinear", "bicubic"]


def correlate(images: torch.Tensor, kernels: torch.Tensor) -> torch.Tensor:
    """Filter each of the (N, 3, H, W) `images` with its kernel, using reflection padding."""
    padded = functional.pad(images, [kernels.shape[-1] // 2] * 4, "reflect").flatten(0, 1)[None]
    weights = kernels.to(images).expand(len(images), -1, -1).repeat_interleave(3, 0)[:, None]
    return functional.conv2d(padded, weights, groups=len(weights)).reshape(images.shape)


def sharpen(images: torch.Tensor) -> torch.Tensor:
    line = torch.softmax(-(torch.arange(-25, 26) ** 2) / 128, 0)
    kernel = torch.outer(line, line)[None]
    detail = images - correlate(images, kernel)
    mask = correlate((detail.abs() * 255 > 10).float(), kernel)
    return mask * (images + detail / 2).clamp(0, 1) + (1 - mask) * images


def _sample_kernel(rng: np.random.Generator, suffix: str | None) -> np.ndarray:
    """Sample a blur kernel for the round that `suffix` names, or the final sinc kernel if it is None."""
    radius = rng.integers(3, 11)
    offsets = np.moveaxis(np.mgrid[-radius : radius + 1, -radius : radius + 1], 0, -1)
    if suffix is None or rng.random() < DEFAULT_CONSTANTS[f"sinc_prob{suffix}"]:
        cutoff = rng.uniform(np.pi / (3 if suffix is None or radius < 6 else 5), np.pi)
        distance = np.linalg.norm(offsets, axis=-1).clip(1e-9)
        weights = cutoff * j1(cutoff * distance) / (2 * np.pi * distance)
    else:
        kind = rng.choice(6, p=DEFAULT_CONSTANTS[f"kernel_prob{suffix}"])
        low, high = DEFAULT_CONSTANTS[f"blur_sigma{suffix}"]
        sigmas = np.resize(rng.uniform(low, high, 1 + kind % 2), 2)
        angle = rng.uniform(-np.pi, np.pi)
        rotation = np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])
        squared_distance = (
            offsets @ np.linalg.inv(rotation @ np.diag(sigmas**2) @ rotation.T) * offsets
        ).sum(-1)
        low, high = DEFAULT_CONSTANTS[f"beta{'p' if kind > 3 else 'g'}_range{suffix}"]
        beta = 1 if kind < 2 else rng.uniform(low, 1) if rng.random() < 0.5 else rng.uniform(1, high)
        weights = 1 / (1 + squared_distance**beta) if kind > 3 else np.exp(-(squared_distance**beta) / 2)
    return np.pad(weights / weights.sum(), 10 - radius)


def add_noise(image: torch.Tensor, is_gray: bool, is_poisson: bool, strength: float) -> torch.Tensor:
    base = torch.einsum("c,chw->hw", _TO_YCC[0].to(image), image)[None] if is_gray else image
    if not is_poisson:
        return (image + torch.randn_like(base) * strength / 255).clamp(0, 1)
    rounded = (base * 255).round().clamp(0, 255) / 255
    photons = 2 ** math.ceil(math.log2(len(rounded.unique())))
    return (image + strength * (torch.poisson(rounded * photons) / photons - rounded)).clamp(0, 1)


def _add_random_noise(images: torch.Tensor, rng: np.random.Generator, suffix: str) -> torch.Tensor:
    is_poisson = rng.random() >= DEFAULT_CONSTANTS[f"gaussian_noise_prob{suffix}"]
    limits = DEFAULT_CONSTANTS[f"{'poisson_scale' if is_poisson else 'noise'}_range{suffix}"]
    gray_probability = DEFAULT_CONSTANTS[f"gray_noise_prob{suffix}"]
    return torch.stack(
        [
            add_noise(image, rng.random() < gray_probability, is_poisson, rng.uniform(*limits))
            for image in images
        ]
    )


def _apply_jpeg(images: torch.Tensor, rng: np.random.Generator, suffix: str) -> torch.Tensor:
    count, _, height, width = images.shape
    low, high = DEFAULT_CONSTANTS[f"jpeg_range{suffix}"]
    qualities = torch.tensor(rng.uniform(low, high, count)).to(images)
    factors = torch.where(qualities < 50, 50 / qualities, 2 - qualities / 50).reshape(-1, 1, 1, 1, 1, 1)
    luma_steps, chroma_steps = torch.tensor(build_jpeg_rows(np.array([50]))[0, layout.VALUES :]).reshape(
        2, 3, 8, 8
    )[:, 0]
    dct = _DCT.to(images)

    def quantize_planes(planes: torch.Tensor, steps: torch.Tensor) -> torch.Tensor:
        steps = steps.to(images) * factors
        coefficients = dct @ planes.unfold(2, 8, 8).unfold(3, 8, 8) @ dct.T
        return (dct.T @ ((coefficients / steps).round() * steps) @ dct).transpose(3, 4).reshape(planes.shape)

    padded = functional.pad(images.clamp(0, 1) * 255, [0, -width % 16, 0, -height % 16])
    ycc = torch.einsum("ac,nchw->nahw", _TO_YCC.to(images), padded)
    chroma = functional.interpolate(
        quantize_planes(functional.avg_pool2d(ycc[:, 1:], 2), chroma_steps), scale_factor=2
    )
    ycc = torch.cat([quantize_planes(ycc[:, :1] - 128, luma_steps.T) + 128, chroma], 1)
    return (
        torch.einsum("ac,nchw->nahw", _TO_YCC.inverse().to(images), ycc)[..., :height, :width].clamp(0, 255)
        / 255
    )


def _sample_resize_factor(rng: np.random.Generator, suffix: str) -> float:
    low, high = DEFAULT_CONSTANTS[f"resize_range{suffix}"]
    return rng.choice(
        [rng.uniform(1, high), rng.uniform(low, 1), 1], p=DEFAULT_CONSTANTS[f"resize_prob{suffix}"]
    )


def apply_real_esrgan(pixels: torch.Tensor, scale: int, rng: np.random.Generator) -> torch.Tensor:
    """Degrade uint8 (N, 3, H, W) `pixels`. As published, a batch shares its resizes and noise type."""

    def apply_blur(images: torch.Tensor, suffix: str | None) -> torch.Tensor:
        kernels = np.array([_sample_kernel(rng, suffix) for _ in images])
        if suffix is None:
            kernels[rng.random(len(images)) >= DEFAULT_CONSTANTS["final_sinc_prob"]] = np.pad([[1]], 10)
        return correlate(images, torch.tensor(kernels))

    def resize_and_filter(images: torch.Tensor) -> torch.Tensor:
        return apply_blur(functional.interpolate(images, output_size, mode=str(rng.choice(_MODES))), None)

    output_size = [side // scale for side in pixels.shape[2:]]
    images = apply_blur(sharpen(pixels / 255), "")
    images = functional.interpolate(
        images, scale_factor=float(_sample_resize_factor(rng, "")), mode=str(rng.choice(_MODES))
    )
    images = _apply_jpeg(_add_random_noise(images, rng, ""), rng, "")
    if rng.random() < DEFAULT_CONSTANTS["second_blur_prob"]:
        images = apply_blur(images, "2")
    factor = _sample_resize_factor(rng, "2")
    images = functional.interpolate(
        images, [int(side * factor) for side in output_size], mode=str(rng.choice(_MODES))
    )
    images = _add_random_noise(images, rng, "2")
    images = (
        _apply_jpeg(resize_and_filter(images), rng, "2")
        if rng.random() < 0.5
        else resize_and_filter(_apply_jpeg(images, rng, "2"))
    )
    return (images * 255).round().clamp(0, 255).byte()
