"""Read and write a sweep's failures and the example images of its report."""

import io
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from PIL import Image

from dalideg.base.files import encode_dataframe_csv, encode_npz, read_arrays
from dalideg.runs.output_directory import OutputDirectory
from dalideg.runs.sweeps import CROPS_FILE, EXAMPLE_IMAGES_FILE, FAILURE_ARRAYS_FILE, FAILURES_FILE, Sweep

MAX_EXAMPLE_SIZE = 256  # in pixels; larger images are cropped, since downscaling would hide the degradation


class ExampleKey(NamedTuple):
    degradation: str
    kind: str  # strip or failure
    sample: int
    level: float | None  # None is clean


def read_failures(directory: Path) -> pd.DataFrame | None:
    """Return the failures, mildest first, or None. Reads the arrays, since the CSV escapes its text."""
    return (
        pd.DataFrame(read_arrays(directory / FAILURE_ARRAYS_FILE, "id", "level"))
        if (directory / FAILURE_ARRAYS_FILE).exists()
        else None
    )


def write_failures(directory: OutputDirectory, sweep: Sweep, new_failures: pd.DataFrame) -> None:
    """Merge `new_failures` with the stored ones, keeping each image's mildest failure per degradation."""
    rows = (
        pd.concat([read_failures(directory.path), new_failures])
        if (directory / FAILURE_ARRAYS_FILE).exists()
        else new_failures
    )
    steps = sweep.curve[["degradation", "level", "step"]]
    clean_column = "clean_score" if "clean_score" in rows else "clean_probability"
    rows = rows.merge(steps).sort_values(
        ["degradation", "step", clean_column, "id"], ascending=[True, True, False, True]
    )
    rows = rows.drop_duplicates(["degradation", "id"]).drop(columns="step")
    arrays = {
        str(name): rows[name].to_numpy(None if pd.api.types.is_numeric_dtype(rows[name]) else str)
        for name in rows
    }
    directory.write(FAILURE_ARRAYS_FILE, encode_npz(**arrays))
    rounded_probabilities = {
        str(name): rows[name].astype(float).round(6)
        for name in rows
        if str(name).endswith(("probability", "score"))
    }
    directory.write(
        FAILURES_FILE,
        encode_dataframe_csv(rows.assign(level=rows["level"].map("{:.7g}".format), **rounded_probabilities)),
    )


def read_example_images(directory: Path) -> dict[ExampleKey, bytes]:
    """Return the stored example images as PNG or JPEG bytes."""
    if not (directory / EXAMPLE_IMAGES_FILE).exists():
        return {}
    arrays = read_arrays(directory / EXAMPLE_IMAGES_FILE, "keys")
    keys = [
        ExampleKey(name, kind, int(sample), None if level == "None" else float(level))
        for name, kind, sample, level in arrays["keys"].tolist()
    ]
    return {key: arrays[str(index)].tobytes() for index, key in enumerate(keys)}


def encode_example_image(image: np.ndarray) -> bytes:
    """Center-crop `image` to MAX_EXAMPLE_SIZE. Encode it as PNG if it is small, else as JPEG."""
    top, left = (max(side - MAX_EXAMPLE_SIZE, 0) // 2 for side in image.shape[:2])
    cropped = Image.fromarray(image[top : top + MAX_EXAMPLE_SIZE, left : left + MAX_EXAMPLE_SIZE])
    buffer = io.BytesIO()
    if max(cropped.size) <= 96:
        cropped.save(buffer, "PNG")
    else:
        cropped.save(buffer, "JPEG", quality=93, subsampling=0)
    return buffer.getvalue()


def write_example_images(directory: OutputDirectory, images: Mapping[ExampleKey, np.ndarray]) -> None:
    """Store `images`, replacing all stored examples of the same degradations."""
    replaced_degradations = {key.degradation for key in images}
    encoded_images = {
        key: content
        for key, content in read_example_images(directory.path).items()
        if key.degradation not in replaced_degradations
    }
    encoded_images |= {key: encode_example_image(image) for key, image in images.items()}
    arrays_by_index = {
        str(index): np.frombuffer(content, np.uint8) for index, content in enumerate(encoded_images.values())
    }
    directory.write(
        EXAMPLE_IMAGES_FILE,
        encode_npz(keys=np.array([list(map(str, key)) for key in encoded_images], str), **arrays_by_index),
    )


def read_crops(directory: Path) -> dict[tuple[str, str], np.ndarray]:
    """Return a restorer's input, output and target crops, keyed by (degradation, caption)."""
    if not (directory / CROPS_FILE).exists():
        return {}
    arrays = read_arrays(directory / CROPS_FILE, "keys")
    return {
        (name, caption): arrays[str(index)] for index, (name, caption) in enumerate(arrays["keys"].tolist())
    }


def write_crops(directory: OutputDirectory, crops: dict[tuple[str, str], np.ndarray]) -> None:
    """Store `crops`, replacing all stored crops of the same degradations."""
    replaced_degradations = {name for name, _ in crops}
    crops = {
        key: images
        for key, images in read_crops(directory.path).items()
        if key[0] not in replaced_degradations
    } | crops
    arrays_by_index = {str(index): images for index, images in enumerate(crops.values())}
    directory.write(CROPS_FILE, encode_npz(keys=np.array(list(crops), str), **arrays_by_index))
