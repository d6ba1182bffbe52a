"""Use a Hugging Face image processor for a model's resize, crop and normalization.

The processor runs unmodified. Probe images give its affine map from pixels to inputs, and inverting that map
gives the uint8 pixels that degradations apply to.
"""

import json
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, cast

import numpy as np
from PIL import Image

from dalideg.base.errors import InputError, import_extra

_PROBE_SIZES = ((301, 403), (517, 233), (96, 96))
_PROCESSOR_CLASSES: dict[str, type] = {}  # loaded so far, including those from a model's custom code
_MAX_ROUNDING_ERROR = 0.01  # in gray levels


class PixelMap(NamedTuple):
    """Input channel c is (pixel[channel_order[c]] / 255 - mean) / std, with mean and std in RGB order."""

    mean: list[float]
    std: list[float]
    channel_order: list[int]
    size: tuple[int, int]


@dataclass(frozen=True)
class ProcessorTransform:
    """A processor's resize and crop, as a function of uint8 RGB images. Equal settings compare equal."""

    settings_json: str

    @classmethod
    def from_processor(cls, processor: Any) -> "ProcessorTransform":
        _PROCESSOR_CLASSES[type(processor).__name__] = type(processor)
        return cls(json.dumps(json.loads(processor.to_json_string()), sort_keys=True))

    @cached_property
    def processor(self) -> Any:
        transformers = import_extra("transformers", "hf")
        settings = json.loads(self.settings_json)
        class_name = str(settings.get("image_processor_type"))
        processor_class: Any = _PROCESSOR_CLASSES.get(class_name) or getattr(transformers, class_name, None)
        if not (
            isinstance(processor_class, type) and issubclass(processor_class, transformers.BaseImageProcessor)
        ):
            raise InputError(
                f"transformers has no image processor {class_name}; pass --crop and --image_size"
            )
        if "data_config" in settings:  # timm's processor writes this key, and reads the other
            settings["pretrained_cfg"] = settings.pop("data_config")
        return cast(Any, processor_class).from_dict(settings)

    def _run_processor(self, image: np.ndarray) -> np.ndarray:
        values = self.processor(Image.fromarray(image), return_tensors="pt")["pixel_values"][0]
        if values.ndim != 3 or len(values) != 3:
            raise InputError(
                f"the image processor must return one (3, H, W) image; got shape {tuple(values.shape)}"
            )
        return values.permute(1, 2, 0).double().numpy()

    @cached_property
    def pixel_map(self) -> PixelMap:
        black, white, color = (
            self._run_processor(np.full((*_PROBE_SIZES[0], 3), value, np.uint8))
            for value in (0, 255, (40, 120, 200))
        )
        size = black.shape[0], black.shape[1]
        black, white, color = (image[size[0] // 2, size[1] // 2] for image in (black, white, color))
        if not (white > black).all():
            raise InputError("the image processor's normalization is per image, not a fixed mean and std")
        channel_order = ((color - black) / (white - black)).argsort().argsort()
        black, white = black[channel_order.argsort()], white[channel_order.argsort()]
        mean, std = (
            [float(f"{value:.6g}") for value in values.round(9)]
            for values in (black / (black - white), 1 / (white - black))
        )
        return PixelMap(mean, std, channel_order.tolist(), size)

    def _recover_pixels(self, image: np.ndarray) -> np.ndarray:
        mean, std, channel_order, size = self.pixel_map
        values = self._run_processor(image)
        if values.shape[:2] != size:
            raise InputError(
                "the image processor's output size varies; call dalideg.sweep with a metric instead"
            )
        return (values[..., np.argsort(channel_order)] * std + mean) * 255

    def verify(self) -> None:
        """Raise InputError unless the processor's outputs on probe images are normalized 8-bit pixels."""
        random = np.random.default_rng(0)
        for size in _PROBE_SIZES:
            pixels = self._recover_pixels(random.integers(256, size=(*size, 3), dtype=np.uint8))
            if np.abs(pixels - pixels.round().clip(0, 255)).max() > _MAX_ROUNDING_ERROR:
                raise InputError(
                    "the image processor's outputs are not normalized 8-bit pixels; use a file.py:factory"
                )

    def __call__(self, image: np.ndarray) -> np.ndarray:
        return np.ascontiguousarray(self._recover_pixels(image).round().clip(0, 255), np.uint8)
