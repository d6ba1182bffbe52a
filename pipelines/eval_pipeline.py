"""Accuracy at several noise levels from one decode: python pipelines/eval_pipeline.py RUN DATA_DIRECTORY"""

import sys
from pathlib import Path
from typing import Any

import numpy as np
import torch
from nvidia.dali import fn, pipeline_def, types

import dalideg

SIGMAS = (0, 10, 25, 50)


@pipeline_def
def build_eval_pipeline(paths: list[Path], config: dict[str, Any], max_batch_size: int, on_gpu: bool) -> Any:
    def iterate_batches() -> Any:
        # An external source can end on a partial batch, which a DALI reader would pad with repeats.
        for start in range(0, len(paths), max_batch_size):
            ids = np.arange(start, min(start + max_batch_size, len(paths)))
            yield [np.fromfile(paths[sample], np.uint8) for sample in ids], ids

    encoded, ids = fn.external_source(iterate_batches(), num_outputs=2)
    images = fn.decoders.image(encoded, device="mixed" if on_gpu else "cpu", jpeg_fancy_upsampling=True)
    size = config["input_size"][1:]
    images = fn.crop(
        fn.resize(images, size=[side / config["crop_pct"] for side in size], mode="not_smaller"), crop=size
    )
    mean, std = ([255 * value for value in config[key]] for key in ("mean", "std"))
    noisy = (dalideg.fn.noise(images, sigma, ids=ids) for sigma in SIGMAS)
    return ids, *(fn.crop_mirror_normalize(batch, mean=mean, std=std, dtype=types.FLOAT) for batch in noisy)


@torch.no_grad()
def main(run_directory: str, data_directory: str, batch_size: int = 32) -> None:
    on_gpu = torch.cuda.is_available()
    model: Any = dalideg.load_model(run_directory).to("cuda" if on_gpu else "cpu")
    paths = sorted(Path(data_directory).glob("*/[!.]*"))
    labels = torch.tensor([model.pretrained_cfg["label_names"].index(path.parent.name) for path in paths])
    pipeline = build_eval_pipeline(
        paths,
        model.pretrained_cfg,
        batch_size,
        on_gpu,
        batch_size=batch_size,
        num_threads=4,
        device_id=0 if on_gpu else None,
    )
    correct_counts = torch.zeros(len(SIGMAS))
    for _ in range(0, len(paths), batch_size):
        ids, *images = (torch.from_dlpack(output.as_tensor()) for output in pipeline.run())
        correct_counts += torch.stack(
            [(model(batch).argmax(1).cpu() == labels[ids]).sum() for batch in images]
        )
    for sigma, count in zip(SIGMAS, correct_counts.tolist(), strict=True):
        print(f"sigma {sigma}: top1 {count / len(paths):.4f}")


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2])
