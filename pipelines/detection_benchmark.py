"""Time a coco-c sweep of a detector, against imagecorruptions with the same model and pycocotools.

    python pipelines/detection_benchmark.py MODEL COCO_JSON [--limit 100] [--workers 2 16]

The baseline follows mmdetection's robustness script: one pass over the images for each corruption and
severity, with a batch size of 1 and the corruption in DataLoader workers.
"""

import argparse
import contextlib
import io
import time
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

import dalideg
from dalideg.base.devices import resolve_device
from dalideg.base.precision import disable_tf32
from dalideg.data.annotations.coco import read_coco
from dalideg.degradations.corruptions import STANDARD_CORRUPTIONS
from dalideg.evaluation.samples import sample_stratified_ids

PASS_COUNT = 1 + 5 * len(STANDARD_CORRUPTIONS)


def time_sweep(model: Any, path: Path, limit: int, device: torch.device) -> tuple[float, float]:
    """Return the seconds of a sweep, and those inside the network's forward passes."""
    marks: list[Any] = []

    def mark_time(*_: Any) -> None:
        on_gpu = device.type == "cuda"
        marks.append(
            torch.cuda.current_stream().record_event(torch.cuda.Event(True))
            if on_gpu
            else time.perf_counter()
        )

    network = getattr(model, "model", model)  # without a Hugging Face model's processor
    start = time.perf_counter()
    with network.register_forward_pre_hook(mark_time), network.register_forward_hook(mark_time):
        dalideg.sweep(model, path, "coco-c", limit=limit, device=str(device))
    seconds = time.perf_counter() - start
    pairs = zip(marks[::2], marks[1::2], strict=True)
    return seconds, sum(
        first.elapsed_time(last) / 1000 if device.type == "cuda" else last - first for first, last in pairs
    )


class CorruptedImages(torch.utils.data.Dataset[torch.Tensor]):
    """Every image, clean and then under each corruption and severity."""

    def __init__(self, paths: list[str]) -> None:
        self.items = list(product([None, *product(range(1, 6), STANDARD_CORRUPTIONS)], paths))

    def __len__(self) -> int:
        return len(self.items)

    def __getitem__(self, index: int) -> torch.Tensor:
        from imagecorruptions import corrupt

        corruption, path = self.items[index]
        image = np.array(Image.open(path).convert("RGB"))
        return torch.tensor(corrupt(image, *corruption) if corruption else image).permute(2, 0, 1)


@torch.no_grad()
def time_baseline(model: Any, path: Path, limit: int, device: torch.device, worker_count: int) -> float:
    from pycocotools.coco import COCO
    from pycocotools.cocoeval import COCOeval

    split = read_coco(path, "val").split
    samples = sample_stratified_ids(split, limit, 0).tolist()
    takes_uint8 = getattr(model, "pretrained_cfg", {}).get("input") == "uint8"
    start = time.perf_counter()
    with contextlib.redirect_stdout(io.StringIO()), disable_tf32():
        truth = COCO(path)
        image_ids = np.sort(truth.getImgIds())[samples].tolist()
        dataset = CorruptedImages(list(map(split.location, samples)))
        context = "fork" if worker_count else None
        images = iter(
            torch.utils.data.DataLoader(
                dataset, None, num_workers=worker_count, multiprocessing_context=context
            )
        )
        model.to(device).eval()
        for _ in range(PASS_COUNT):
            results = []
            for image_id in image_ids:
                image = next(images).to(device)
                (output,) = model([image if takes_uint8 else image / 255])
                boxes = output["boxes"].cpu().numpy()
                boxes[:, 2:] -= boxes[:, :2]
                results += [
                    {"image_id": image_id, "bbox": box, "score": score, "category_id": label}
                    for box, score, label in zip(
                        boxes.tolist(), output["scores"].tolist(), output["labels"].tolist(), strict=True
                    )
                ]
            if results:
                evaluation = COCOeval(truth, truth.loadRes(results), "bbox")
                evaluation.params.imgIds = image_ids
                evaluation.evaluate()
                evaluation.accumulate()
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("annotations", type=Path)
    parser.add_argument("--limit", type=int, default=100)
    parser.add_argument("--workers", type=int, nargs="*", default=[2], help="the baseline's worker counts")
    arguments = parser.parse_args()
    device = resolve_device()
    model = dalideg.create_model(arguments.model, pretrained=True).to(device)
    time_sweep(model, arguments.annotations, 1, device)  # compiles the kernels
    seconds, forward_seconds = time_sweep(model, arguments.annotations, arguments.limit, device)
    print(
        f"dalideg: {seconds:.1f} s, {1 - forward_seconds / seconds:.1%} of it outside the forward passes",
        flush=True,
    )
    for worker_count in arguments.workers:
        baseline = time_baseline(model, arguments.annotations, arguments.limit, device, worker_count)
        print(
            f"imagecorruptions with {worker_count} workers: {baseline:.1f} s, {baseline / seconds:.1f}x",
            flush=True,
        )


if __name__ == "__main__":
    main()
