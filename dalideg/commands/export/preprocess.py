"""Turn image files into the input of the exported model. This file does not need dalideg.

    from preprocess import preprocess
    batch = numpy.stack([preprocess(path) for path in paths])  # uint8 (N, 3, H, W)

It reads model.json from its own directory, and needs NumPy and Pillow. A model with a Hugging Face processor
also needs transformers, and one with timm's padded or non-square crop needs timm.
"""

import json
import math
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps


@cache
def read_config() -> dict[str, Any]:
    return json.loads(Path(__file__).with_name("model.json").read_text())


def convert_to_rgb(image: Image.Image, config: dict[str, Any]) -> Image.Image:
    """Apply the EXIF orientation, map deep gray values to 8 bits, and put transparency on white."""
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith(("I", "F")):
        low, high = config.get("intensity_window") or (0, 1 if image.mode == "F" else 65535)
        values = (np.asarray(image, np.float64).clip(low, high) - low) * (255 / (high - low))
        image = Image.fromarray(np.rint(values).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def resize_and_crop(image: Image.Image, config: dict[str, Any]) -> Image.Image:
    """Resize the shorter side to the input size divided by `crop_pct`, and crop the center."""
    size = np.array(config["input_size"][:0:-1])  # width and height
    resized = np.array([math.floor(side / config["crop_pct"]) for side in size])
    if config.get("crop_mode") != "squash":
        axis = np.argmax(resized / image.size)
        resized = np.maximum(np.array(image.size) * resized[axis] // image.size[axis], resized)
    slack = resized - size
    corner = slack // 2 if config.get("crop_mode") == "floor" else np.rint(slack / 2).astype(int)
    resampling = Image.Resampling[config["interpolation"].upper()]
    return image.resize(tuple(resized.tolist()), resampling).crop(
        (*corner.tolist(), *(corner + size).tolist())
    )


@cache
def _load_processor(settings_json: str) -> Any:
    import transformers

    settings = json.loads(settings_json)
    if "data_config" in settings:
        settings["pretrained_cfg"] = settings.pop("data_config")
    return getattr(transformers, settings["image_processor_type"]).from_dict(settings)


def _run_processor(image: Image.Image, config: dict[str, Any]) -> np.ndarray:
    """Run the Hugging Face processor, and undo its normalization, which the model includes."""
    values = _load_processor(config["processor"])(image, return_tensors="pt")["pixel_values"][0].numpy()
    pixel_map = config["processor_pixel_map"]
    mean, std = (np.array(pixel_map[key])[:, None, None] for key in ("mean", "std"))
    pixels = (values[np.argsort(pixel_map["channel_order"])] * std + mean) * 255
    return pixels.round().clip(0, 255).astype(np.uint8)


def _run_timm_transform(image: Image.Image, config: dict[str, Any]) -> np.ndarray:
    from timm.data import create_transform

    options = {key: config[key] for key in ("interpolation", "crop_pct", "crop_mode")}
    transform = create_transform(
        tuple(config["input_size"]), mean=config["border_color"], normalize=False, **options
    )
    return transform(image).numpy()


def preprocess(image: Image.Image | str | Path) -> np.ndarray:
    """Return the model's uint8 (3, H, W) input for a PIL image or a path."""
    config = read_config()
    rgb = convert_to_rgb(image if isinstance(image, Image.Image) else Image.open(image), config)
    if config.get("processor"):
        return _run_processor(rgb, config)
    if "border_color" in config:
        return _run_timm_transform(rgb, config)
    if config.get("task") != "restore":
        rgb = resize_and_crop(rgb, config)
    return np.ascontiguousarray(np.asarray(rgb).transpose(2, 0, 1))
