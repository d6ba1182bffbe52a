"""`spandrel/FILE.pth`: a published restorer, whose architecture spandrel detects from its weights."""

import tarfile
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from dalideg.base.errors import InputError, import_extra
from dalideg.models.checkpoints import StateDict, load_checkpoint
from dalideg.models.metadata import ModelMetadata
from dalideg.models.published import mark_published
from dalideg.models.sources.request import ModelRequest

PREFIX = "spandrel/"
LAYOUT_OPTION = "spandrel_layout"  # stored with a run, so that it loads without the original file
_MAX_STORED_VALUES = 4  # some architectures keep a hyperparameter in a tensor


class SpandrelModel(nn.Module):
    """spandrel's forward pass, with gradients and without its clamp. A gray model restores each channel."""

    pretrained_cfg: dict[str, Any]

    def __init__(self, descriptor: Any, layout: Mapping[str, Any]) -> None:
        super().__init__()
        self.model = descriptor.model
        self.layout = layout
        self.scale = descriptor.scale
        self._channel_count = descriptor.input_channels
        self._size_requirements = descriptor.size_requirements
        self._call_model = descriptor._call_fn  # the descriptor's own call runs in inference mode

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        from spandrel.__helpers.size_req import pad_tensor

        count, _, height, width = images.shape
        _, padded = pad_tensor(
            images.reshape(-1, self._channel_count, height, width), self._size_requirements
        )
        outputs = self._call_model(self.model, padded)[..., : height * self.scale, : width * self.scale]
        return outputs.reshape(count, 3, *outputs.shape[2:])


def _describe_layout(state_dict: StateDict) -> dict[str, Any]:
    """Return each tensor's dtype and shape, and its values if it has few."""
    return {
        name: [
            str(tensor.dtype).removeprefix("torch."),
            list(tensor.shape),
            tensor.tolist() if tensor.numel() <= _MAX_STORED_VALUES else None,
        ]
        for name, tensor in state_dict.items()
    }


def _create_placeholders(layout: Mapping[str, Any]) -> StateDict:
    return {
        name: (torch.zeros(shape) if values is None else torch.tensor(values).reshape(shape)).to(
            getattr(torch, dtype)
        )
        for name, (dtype, shape, values) in layout.items()
    }


def _read_state_dict(spandrel: Any, path: Path) -> StateDict:
    if (
        path.suffix.lower() == ".pth"
        and path.is_file()
        and not (zipfile.is_zipfile(path) or tarfile.is_tarfile(path))
    ):
        try:  # many published files predate torch's zip format, which its safe loader requires
            content = spandrel.ModelLoader().load_state_dict_from_file(path)  # with a restricted unpickler
        except Exception as error:  # unpickling raises many exception types
            raise InputError(f"spandrel cannot read {path}: {error!s:.300}") from error
    else:
        content, _ = load_checkpoint(path)
    state_dict = spandrel.canonicalize_state_dict(content) if isinstance(content, dict) else {}
    return {name: value for name, value in state_dict.items() if torch.is_tensor(value)}


def build_model(request: ModelRequest) -> nn.Module:
    spandrel = import_extra("spandrel", "spandrel")
    path = Path(request.name.removeprefix(PREFIX)).expanduser()
    arguments = dict(request.arguments)
    stored_layout = arguments.pop(LAYOUT_OPTION, None)
    channels, scale = arguments.pop("channels", 3), arguments.pop("scale", None)
    if request.num_classes or arguments or channels != 3:
        raise InputError(
            f"{request.name} is a restorer of RGB images: it needs --task restore, and takes no model_args, "
            "mosaics or CutBlur inputs"
        )
    state_dict = _create_placeholders(stored_layout) if stored_layout else _read_state_dict(spandrel, path)
    try:
        descriptor = spandrel.ModelLoader().load_from_state_dict(state_dict)
    except spandrel.UnsupportedModelError as error:
        raise InputError(
            f"spandrel does not recognize the architecture of {path}; use a file.py:factory"
        ) from error
    except (RuntimeError, KeyError, ValueError, AssertionError) as error:
        raise InputError(f"spandrel cannot load {path}: {error!s:.300}") from error
    channel_counts = descriptor.input_channels, descriptor.output_channels
    if not isinstance(descriptor, spandrel.ImageModelDescriptor) or channel_counts not in ((1, 1), (3, 3)):
        raise InputError(
            f"{path} is for {descriptor.purpose}, with {channel_counts} channels; expected RGB or "
            "gray images in and out"
        )
    if scale not in (None, descriptor.scale):
        raise InputError(f"{path} has scale {descriptor.scale}, but the data or --scale gives {scale}")
    model = SpandrelModel(descriptor, stored_layout or _describe_layout(state_dict))
    model.pretrained_cfg = ModelMetadata(task="restore", scale=descriptor.scale).to_dict()
    if request.pretrained:
        mark_published(model)
    return model
