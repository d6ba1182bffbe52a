"""Detect whether a model has its published weights.

timm attaches an architecture's `pretrained_cfg` whether or not it loaded them.
"""

import hashlib
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from dalideg.models.checkpoints import read_state_dicts
from dalideg.models.metadata import ModelMetadata, get_metadata, get_pretrained_cfg


def _hash_tensors(tensors: Iterable[torch.Tensor]) -> str:
    digest = hashlib.sha256()
    for tensor in tensors:
        digest.update(tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()[:32]


def compute_weights_digest(model: nn.Module) -> str:
    """Return a hash of the model's state dict, or the `weights_digest` that it declares."""
    declared_digest = getattr(model, "weights_digest", None)  # set by ONNX models and wrapped functions
    return declared_digest or _hash_tensors(
        value for value in model.state_dict().values() if torch.is_tensor(value)
    )


def mark_published(model: Any) -> None:
    """Record the digest of freshly downloaded weights in `pretrained_cfg`."""
    model.pretrained_cfg = {**model.pretrained_cfg, "published_weights": _hash_tensors(model.parameters())}


def has_published_weights(model: nn.Module) -> bool:
    """Return whether the weights are unchanged since download, and so not trained on the user's data."""
    if digest := get_metadata(model).published_weights:
        return digest == _hash_tensors(model.parameters())
    return _compute_published_fraction(model) > 0.9  # timm may fuse or split a few tensors on load


def get_trusted_metadata(model: nn.Module) -> ModelMetadata:
    """Return the model's metadata, or an empty one if it is only timm's default for the architecture."""
    metadata = get_metadata(model)
    is_architecture_default = metadata.architecture and not metadata.published_weights
    return (
        ModelMetadata()
        if not metadata.mean or (is_architecture_default and _compute_published_fraction(model) < 0.5)
        else metadata
    )


def _compute_published_fraction(model: nn.Module) -> float:
    """Return the fraction of the model's parameters that occur in timm's cached weights file."""
    from huggingface_hub import try_to_load_from_cache

    config = get_pretrained_cfg(model)
    repository = (config.get("hf_hub_id") or "").partition("@")[0]
    files = [config.get("file")]
    if repository.count("/") == 1 and not repository.endswith("/"):
        file_names = [
            "model.safetensors",
            "pytorch_model.bin",
            "open_clip_model.safetensors",
            config.get("hf_hub_filename"),
        ]
        files += [try_to_load_from_cache(repository, name) for name in file_names if name]
    file = next((file for file in files if isinstance(file, str)), None)
    if file is None:
        return 0.0
    published_digests = {
        _hash_tensors([tensor.float()])
        for weights in read_state_dicts(file).values()
        for tensor in weights.values()
    }
    matched_count = sum(
        parameter.numel()
        for parameter in model.parameters()
        if _hash_tensors([parameter.float()]) in published_digests
    )
    return matched_count / max(sum(parameter.numel() for parameter in model.parameters()), 1)
