"""Benchmarks of camera degradations, Real-ESRGAN and the standard corruptions."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from PIL import Image

from dalideg.commands.bench.augmentation import BenchmarkContext, ResultRow, get_evenly_spaced_levels
from dalideg.commands.bench.baselines import import_albumentations, is_installed
from dalideg.commands.bench.reference_esrgan import apply_real_esrgan
from dalideg.commands.bench.timing import Workload, limit_threads
from dalideg.degradations.camera import FULL_WELL, make_disk_kernel
from dalideg.degradations.corruptions import CORRUPTIONS, STANDARD_CORRUPTIONS
from dalideg.engines.pixels import to_channels_last, to_device
from dalideg.loading.augment import degrade
from dalideg.loading.corrupt import corrupt

ESRGAN_IMAGE_SIZE = 400


def _resize_with_pillow(image: np.ndarray, factor: float) -> Any:
    original = Image.fromarray(image)
    width, height = (max(round(side * factor), 1) for side in original.size)
    return np.asarray(original.resize((width, height)).resize(original.size))


def _resize_with_opencv(image: np.ndarray, factor: float) -> Any:
    import cv2

    small = cv2.resize(image, None, fx=factor, fy=factor, interpolation=cv2.INTER_AREA)
    return cv2.resize(small, image.shape[1::-1], interpolation=cv2.INTER_CUBIC)


def _defocus_with_opencv(image: np.ndarray, radius: float) -> Any:
    import cv2

    return cv2.filter2D(image, -1, make_disk_kernel(radius), borderType=cv2.BORDER_REPLICATE)


def _add_shot_noise_with_albumentations(image: np.ndarray, stops: float) -> Any:
    return import_albumentations().augmentations.pixel.functional.shot_noise(
        image, 2**stops / FULL_WELL, np.random.default_rng(0)
    )


# Each library's fastest method. OpenCV has no antialiased bicubic, so it downscales with INTER_AREA.
_BASELINES: dict[str, list[tuple[str, str, Callable[[np.ndarray, float], Any]]]] = {
    "resize": [("Pillow", "PIL", _resize_with_pillow), ("OpenCV", "cv2", _resize_with_opencv)],
    "defocus": [("OpenCV", "cv2", _defocus_with_opencv)],
    "low-light": [("Albumentations", "albumentations", _add_shot_noise_with_albumentations)],
}


def _build_loop_workload(function: Callable[[Any, Any], Any], images: np.ndarray, levels: Any) -> Workload:
    return lambda: len([function(image, level) for image, level in zip(images, levels, strict=True)])


def _move_to_device(bench: BenchmarkContext, images: np.ndarray) -> Any:
    return images if bench.device.type == "cpu" else to_channels_last(to_device(images, bench.device))


def _build_degrade_workload(*arguments: Any) -> Workload:
    return lambda: len(degrade(*arguments))


def _mark_cpu_rows(rows: list[ResultRow], *names: str) -> list[ResultRow]:
    return [row | {"device": "cpu"} if row["contender"] in names else row for row in rows]


def benchmark_camera(bench: BenchmarkContext) -> Iterator[list[ResultRow]]:
    """Time `resize`, `defocus` and `low-light` on one thread, with levels that cover the grid."""
    for size in bench.sizes:
        images = bench.inputs.generate_crops(bench.get_batch_size(size), size, size)
        for name, baselines in _BASELINES.items():
            levels = get_evenly_spaced_levels(name, len(images))
            workloads = {"dalideg": _build_degrade_workload(_move_to_device(bench, images), name, levels)}
            workloads |= {
                library: _build_loop_workload(function, images, levels)
                for library, module, function in baselines
                if is_installed(module)
            }
            with limit_threads(1):
                rows = bench.measure_rows(workloads, degradation=name, size=size, batch=len(images))
            yield _mark_cpu_rows(rows, *(library for library, _, _ in baselines))


def benchmark_real_esrgan(bench: BenchmarkContext) -> Iterator[list[ResultRow]]:
    """Time `real-esrgan` at x4 on one thread, against its published steps in plain torch."""
    side = max(bench.settings.sizes[-1], 160) if bench.settings.sizes else ESRGAN_IMAGE_SIZE
    images = bench.inputs.generate_crops(
        bench.settings.batch_size or (12 if bench.device.type == "cuda" else 2), side, side
    )
    planar = torch.tensor(images, device=bench.device).permute(0, 3, 1, 2).contiguous()
    rng = np.random.default_rng(0)
    workloads = {
        "dalideg": _build_degrade_workload(_move_to_device(bench, images), "real-esrgan", 4),
        "plain torch": lambda: len(apply_real_esrgan(planar, 4, rng)),
    }
    with limit_threads(1):
        rows = bench.measure_rows(workloads, degradation="real-esrgan", size=side, batch=len(images))
    yield rows


def benchmark_corruptions(bench: BenchmarkContext) -> Iterator[list[ResultRow]]:
    """Time `corrupt` on one thread over the five severities, against imagecorruptions."""
    if not is_installed("imagecorruptions"):
        print("Not measured: the corruptions extra has the baseline, and the photos for frost.")
        return
    import imagecorruptions

    size = max(bench.sizes[-1], 32)
    severities = np.arange(bench.settings.batch_size or (640 if bench.device.type == "cuda" else 20)) % 5 + 1
    images = bench.inputs.generate_crops(len(severities), size, size)
    batch = _move_to_device(bench, images)
    seconds: dict[str, float] = {}
    for name in CORRUPTIONS:
        workloads = {
            "dalideg, one at a time": _build_loop_workload(
                partial(corrupt, corruption_name=name), images[:5], severities[:5].tolist()
            ),
            "dalideg, in a batch": _build_degrade_workload(batch, f"coco-c/{name}", severities),
            "imagecorruptions": _build_loop_workload(
                partial(imagecorruptions.corrupt, corruption_name=name), images[:5], severities[:5]
            ),
        }
        with limit_threads(1):
            rows = bench.measure_rows(workloads, degradation=name, size=size)
        rows = _mark_cpu_rows(rows, "dalideg, one at a time", "imagecorruptions")
        for row in rows:
            seconds[row["contender"]] = (
                seconds.get(row["contender"], 0) + (name in STANDARD_CORRUPTIONS) / row["median"]
            )
        yield rows
    reference_seconds = next(iter(seconds.values()))
    yield [
        {
            **{key: row[key] for key in ("contender", "device", "threads", "unit", "size")},
            **dict.fromkeys(("median", "low", "high"), len(STANDARD_CORRUPTIONS) / total),
            "degradation": "the 15",
            "note": f"{total / reference_seconds:.2f}x, from the medians above",
        }
        for row, total in zip(rows, seconds.values(), strict=True)
    ]
