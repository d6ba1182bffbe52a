"""Baselines: per-image degradation and the full augmentation, implemented with other libraries.

Each library is used in its fastest way. Random parameters are sampled outside the timing, transforms are
built once and called without a Compose, and a batch is normalized in one call.
"""

import os
import warnings
from collections.abc import Callable
from functools import cache, partial
from importlib.util import find_spec
from typing import Any, NamedTuple

import numpy as np
import torch

from dalideg.degradations import references
from dalideg.degradations.plan import Plan
from dalideg.engines.pixels import ImageBatch, get_image_sizes, to_channels_last
from dalideg.kernels import layout
from dalideg.kernels.ragged import concatenate

BASELINE_DEGRADATIONS = ("jpeg", "blur", "noise", "salt-pepper")
_OPENCV_ONLY_DEGRADATIONS = ("mono-noise", "mono-salt-pepper", "motion-blur", "window-blur")
MEAN = (0.49, 0.48, 0.45)
STD = (0.25, 0.24, 0.26)
PAD = 4


class AugmentationCase(NamedTuple):
    """The inputs that every implementation in one comparison receives."""

    degradation: str
    images: np.ndarray
    levels: np.ndarray  # one for each image
    plan: Plan | None  # the full augmentation's parameters, or None to only degrade every image
    device: torch.device


class Implementation(NamedTuple):
    run: Callable[[], Any]  # returns the batch; uint8 results are (N, H, W, 3) and float ones (N, 3, H, W)
    note: str = ""
    on_cpu: bool = False  # runs on the CPU regardless of the case's device


def _get_kernel_size(sigma: float) -> int:
    return 2 * int(3 * sigma + 0.5) + 1


def _degrade_with_opencv(name: str, image: np.ndarray, level: float) -> np.ndarray:
    import cv2

    if name == "jpeg":
        _, encoded = cv2.imencode(
            ".jpg", cv2.cvtColor(image, cv2.COLOR_RGB2BGR), [cv2.IMWRITE_JPEG_QUALITY, int(level)]
        )
        return cv2.imdecode(encoded, cv2.IMREAD_COLOR_RGB)
    if name == "blur":
        return cv2.GaussianBlur(image, (_get_kernel_size(level),) * 2, level, borderType=cv2.BORDER_REPLICATE)
    if name == "motion-blur":
        return cv2.blur(image, (int(level), 1), borderType=cv2.BORDER_CONSTANT)
    if name == "window-blur":
        return cv2.GaussianBlur(image, (int(level),) * 2, 0, borderType=cv2.BORDER_CONSTANT)
    flat = image.reshape(len(image), -1)
    is_monochrome = name.startswith("mono")

    def sample_field(draw: Any, dtype: type, *parameters: float) -> np.ndarray:
        values = draw(np.empty(image.shape[:2] if is_monochrome else flat.shape, dtype), *parameters)
        return cv2.merge([values] * 3).reshape(flat.shape) if is_monochrome else values

    if name.endswith("noise"):
        return cv2.add(flat, sample_field(cv2.randn, np.int16, 0, level), dtype=cv2.CV_8U).reshape(
            image.shape
        )
    draws = sample_field(cv2.randu, np.uint16, 0, 65536)
    threshold = round(level * 32768)
    return (
        (flat & cv2.compare(draws, threshold, cv2.CMP_GE)) | cv2.compare(draws, 65536 - threshold, cv2.CMP_GE)
    ).reshape(image.shape)


def import_albumentations() -> Any:
    os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"  # or importing it goes online
    import albumentations

    return albumentations


@cache
def _build_albumentations_transform(name: str, level: float) -> Any:
    A = import_albumentations()
    if name == "jpeg":
        return A.ImageCompression(quality_range=(int(level),) * 2, p=1)
    if name == "blur":
        return A.GaussianBlur(blur_limit=(_get_kernel_size(level),) * 2, sigma_limit=(level, level), p=1)
    if name == "noise":
        return A.GaussNoise(std_range=(level / 255,) * 2, p=1)
    return A.SaltAndPepper(amount=(level, level), salt_vs_pepper=(0.5, 0.5), p=1)


def _degrade_with_torchvision(name: str, image: np.ndarray, level: float) -> np.ndarray:
    from torchvision.transforms.v2 import functional

    tensor = torch.from_numpy(image).permute(2, 0, 1)
    if name == "jpeg":
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # from its JPEG codec
            tensor = functional.jpeg(tensor, int(level))
    elif name == "blur":
        tensor = functional.gaussian_blur(
            tensor, [min(_get_kernel_size(level), 2 * len(image) - 1)] * 2, [level] * 2
        )
    else:
        tensor = (
            functional.gaussian_noise(tensor.float(), sigma=level, clip=False).round_().clamp_(0, 255).byte()
        )
    return tensor.permute(1, 2, 0).numpy()


def build_image_loop(
    case: AugmentationCase, degrade: Callable[[str, np.ndarray, float], np.ndarray], use_numpy: bool = False
) -> Callable[[], Any]:
    """Process one image at a time. `use_numpy` flips with NumPy and normalizes with torchvision."""
    images = case.images
    levels = case.levels.tolist()
    (count, height, width, _) = case.images.shape
    if case.plan is None:
        return lambda: np.stack(
            [degrade(case.degradation, image, level) for image, level in zip(images, levels, strict=True)]
        )
    flip, normalization = _build_numpy_steps() if use_numpy else _build_opencv_steps()
    rows = case.plan.rows.tolist()
    canvas = np.zeros((height + 2 * PAD, width + 2 * PAD, 3), np.uint8)

    def run() -> torch.Tensor:
        batch = np.empty((count, height, width, 3), np.uint8)
        middle = canvas[PAD:-PAD, PAD:-PAD]
        for index, row in enumerate(rows):
            clean = flip(images[index]) if row[layout.FLIP] else images[index]
            box = slice(row[layout.TOP], row[layout.BOTTOM]), slice(row[layout.LEFT], row[layout.RIGHT])
            if row[layout.OUTSIDE] == layout.DEGRADED:
                middle[:] = degrade(case.degradation, clean, levels[index])
                middle[box] = clean[box]
            else:
                middle[:] = clean
                middle[box] = 0
            top = PAD + row[layout.SHIFT_Y]
            left = PAD + row[layout.SHIFT_X]
            batch[index] = canvas[top : top + height, left : left + width]
        return normalization(batch)

    return run


def _build_numpy_steps() -> tuple[Any, Any]:
    """Return (flip, normalize) functions that use NumPy and torchvision."""
    from torchvision import transforms

    transform = transforms.Compose([transforms.ToTensor(), transforms.Normalize(MEAN, STD)])
    return (lambda image: image[:, ::-1].copy()), (
        lambda batch: torch.stack([transform(image) for image in batch])
    )


def _build_opencv_steps() -> tuple[Any, Any]:
    """Return (flip, normalize) functions that use OpenCV."""
    import cv2

    table = ((np.arange(256)[:, None, None] / 255 - MEAN) / STD).astype(np.float32)

    def normalization(batch: np.ndarray) -> torch.Tensor:
        flat = cv2.LUT(batch.reshape(len(batch), -1, 3), table)
        return torch.from_numpy(flat.reshape(batch.shape)).permute(0, 3, 1, 2)

    return partial(cv2.flip, flipCode=1), normalization


def _degrade_with_kornia(name: str, images: torch.Tensor, levels: torch.Tensor, window: int) -> torch.Tensor:
    """Degrade float `images` with values in [0, 1]."""
    import kornia

    if name == "jpeg":
        return kornia.enhance.jpeg_codec_differentiable(images.contiguous(), levels)
    if name == "blur":
        return kornia.filters.gaussian_blur2d(images, window, levels[:, None].expand(-1, 2), "replicate")
    broadcast_levels = levels[:, None, None, None]
    if name == "noise":
        return torch.addcmul(images, torch.randn_like(images), broadcast_levels / 255).clamp_(0, 1)
    draws = torch.rand_like(images)
    return torch.where(draws < broadcast_levels, draws < broadcast_levels / 2, images)


def _build_kornia_baseline(case: AugmentationCase) -> Callable[[], Any]:
    images = torch.tensor(case.images, device=case.device).permute(0, 3, 1, 2).contiguous()
    levels = torch.tensor(case.levels, dtype=torch.float32, device=case.device)
    degrade = partial(_degrade_with_kornia, case.degradation, window=_get_kernel_size(case.levels.max()))
    if case.plan is None:
        return lambda: (
            degrade(images / 255, levels).mul_(255).round_().clamp_(0, 255).byte().permute(0, 2, 3, 1)
        )
    column = torch.tensor(case.plan.rows, device=case.device).T[..., None, None, None]
    degraded_indices = torch.tensor(np.flatnonzero(case.plan.uses_fill(layout.DEGRADED)), device=case.device)
    y, x = (torch.arange(side, device=case.device) for side in images.shape[2:])
    mean, std = (torch.tensor(values, device=case.device)[:, None, None] for values in (MEAN, STD))

    def run() -> torch.Tensor:
        clean = torch.where(column[layout.FLIP] > 0, images.flip(3), images) / 255
        box = ((y[:, None] >= column[layout.TOP]) & (y[:, None] < column[layout.BOTTOM])) & (
            (x >= column[layout.LEFT]) & (x < column[layout.RIGHT])
        )
        out = clean.masked_fill(box, 0)
        if len(degraded_indices):
            selected = clean[degraded_indices]
            out[degraded_indices] = torch.where(
                box[degraded_indices], selected, degrade(selected, levels[degraded_indices])
            )
        out = torch.nn.functional.pad(out, (PAD,) * 4)
        out = out.gather(2, (y[:, None] + PAD + column[layout.SHIFT_Y]).expand(-1, 3, -1, out.shape[3]))
        return (
            out.gather(3, (x + PAD + column[layout.SHIFT_X]).expand(-1, 3, len(y), -1)).sub_(mean).div_(std)
        )

    return run


def _build_dali_baseline(case: AugmentationCase) -> Callable[[], Any]:
    from nvidia.dali import fn

    from dalideg.engines.dali import operators
    from dalideg.engines.dali.runner import MAX_BATCH_SIZE, PipelineRunner, convert_to_pixels, create_source

    def build_graph(backend: str) -> Any:
        images = create_source("images", backend, "HWC")
        level = create_source("level")
        degrade = {
            "jpeg": partial(fn.jpeg_compression_distortion, quality=level),
            "blur": partial(fn.gaussian_blur, sigma=level),
            "noise": partial(fn.noise.gaussian, stddev=level),
            "salt-pepper": partial(fn.noise.salt_and_pepper, prob=level, per_channel=True),
        }[case.degradation]
        if case.plan is None:
            return degrade(images)
        return operators.normalize_images(
            operators.apply_plan(images, create_source("geometry"), degrade), MEAN, STD
        )

    images: ImageBatch = (
        case.images if case.device.type == "cpu" else torch.tensor(case.images, device=case.device)
    )
    inputs = {
        "images": images,
        "level": case.levels.astype(np.int32 if case.degradation == "jpeg" else np.float32),
    }
    if case.plan is not None:
        inputs["geometry"] = operators.build_geometries(case.plan, get_image_sizes(list(case.images)))
    runner = PipelineRunner(build_graph, case.device)

    def run() -> Any:
        parts = [
            convert_to_pixels(
                runner(
                    **{name: value[start : start + MAX_BATCH_SIZE] for name, value in inputs.items()}
                ).as_tensor()
            )
            for start in range(0, len(images), MAX_BATCH_SIZE)
        ]
        out = concatenate(parts)
        return out if case.plan is None else to_channels_last(out)

    return run


_REQUIRED_MODULES = {
    "Albumentations": "albumentations",
    "OpenCV": "cv2",
    "torchvision": "cv2",
    "Kornia": "kornia",
    "stock DALI": "nvidia.dali",
}


@cache
def is_installed(module: str) -> bool:
    return find_spec(module.partition(".")[0]) is not None and find_spec(module) is not None


def list_missing_baselines() -> list[str]:
    return [name for name, module in _REQUIRED_MODULES.items() if not is_installed(module)]


def build_baselines(case: AugmentationCase) -> dict[str, Implementation]:
    """Return an implementation of `case` for each installed library that supports it."""
    name = case.degradation

    def degrade_with_albumentations(name: str, image: np.ndarray, level: float) -> np.ndarray:
        return _build_albumentations_transform(name, level)(image=image)["image"]

    notes = {
        "jpeg": "treats RGB as BGR",
        "blur": "mirrors the border",
        "salt-pepper": "changes all channels together",
    }
    kornia_note = (
        "Kornia has one level per batch, so this uses torch" if name in ("noise", "salt-pepper") else ""
    )
    factories = {
        "Albumentations": lambda: Implementation(
            build_image_loop(case, degrade_with_albumentations), notes.get(name, ""), on_cpu=True
        ),
        "OpenCV": lambda: Implementation(build_image_loop(case, _degrade_with_opencv), on_cpu=True),
        "torchvision": lambda: Implementation(
            build_image_loop(case, _degrade_with_torchvision), "one level for a batch, so looped", on_cpu=True
        ),
        "Kornia": lambda: Implementation(_build_kornia_baseline(case), kornia_note),
        "stock DALI": lambda: Implementation(
            _build_dali_baseline(case), notes[name] if name == "blur" else ""
        ),
        "Pillow and SciPy": lambda: Implementation(
            build_image_loop(case, references.degrade, use_numpy=True), "as in the paper", on_cpu=True
        ),
    }
    if name not in BASELINE_DEGRADATIONS:
        factories = {"OpenCV": factories["OpenCV"]} if name in _OPENCV_ONLY_DEGRADATIONS else {}
    if name == "salt-pepper":
        del factories["torchvision"]  # torchvision has no such transform
    return {
        library: factory()
        for library, factory in factories.items()
        if library not in list_missing_baselines()
    }
