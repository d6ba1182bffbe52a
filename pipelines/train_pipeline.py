"""Endo's method in a custom DALI pipeline: python pipelines/train_pipeline.py DATA_DIRECTORY"""

import sys
from pathlib import Path
from typing import Any

import torch
from nvidia.dali import fn, pipeline_def, types
from nvidia.dali.plugin.pytorch import DALIGenericIterator, LastBatchPolicy

import dalideg

MEAN, STD = [123.7, 116.3, 103.5], [58.4, 57.1, 57.4]


@pipeline_def
def build_train_pipeline(data_directory: str, size: int, on_gpu: bool) -> Any:
    encoded, labels = fn.readers.file(
        file_root=data_directory, shuffle_after_epoch=True, pad_last_batch=True, name="files"
    )
    images = fn.decoders.image(encoded, device="mixed" if on_gpu else "cpu", jpeg_fancy_upsampling=True)
    images = fn.random_resized_crop(images, size=size)
    images = dalideg.fn.augment(images, "jpeg", method="erase-cutblur", flip=True, pad=0)
    return fn.crop_mirror_normalize(images, mean=MEAN, std=STD, dtype=types.FLOAT), labels


def main(data_directory: str, size: int = 224, batch_size: int = 32) -> None:
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    on_gpu = device.type == "cuda"
    pipeline = build_train_pipeline(
        data_directory,
        size,
        on_gpu,
        batch_size=batch_size,
        num_threads=4,
        device_id=0 if on_gpu else None,
        seed=0,
    )
    batches = DALIGenericIterator(
        pipeline, ["x", "y"], reader_name="files", last_batch_policy=LastBatchPolicy.PARTIAL
    )
    class_count = sum(path.is_dir() for path in Path(data_directory).iterdir())
    model = dalideg.create_model("tiny-cnn", class_count).to(device)
    optimizer = torch.optim.AdamW(model.parameters())
    for (batch,) in batches:
        loss = torch.nn.functional.cross_entropy(model(batch["x"]), batch["y"].to(device).long().ravel())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        print(f"{len(batch['x'])} images, loss {loss.item():.3f}")


if __name__ == "__main__":
    main(sys.argv[1])
