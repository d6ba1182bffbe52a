"""`hf/ORG/NAME`, or a directory that `save_pretrained` wrote, through transformers."""

import os
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from dalideg.base.errors import InputError, check_name, import_extra
from dalideg.models.metadata import ModelMetadata
from dalideg.models.output_kinds import OutputKind
from dalideg.models.processors import ProcessorTransform
from dalideg.models.published import mark_published
from dalideg.models.sources.built_in import MODELS
from dalideg.models.sources.hugging_face_spatial import find_architecture_suffix, load_spatial_model
from dalideg.models.sources.request import ModelRequest

PREFIX = "hf/"
_HUB_ARGUMENTS = ("revision", "subfolder")
_EMBEDDING_KEYS = ("image_embeds", "pooler_output", "last_hidden_state")  # in order of preference


class HubModel(nn.Module):
    """A transformers model as a function from normalized RGB images to logits or embeddings.

    Its config's `dalideg_channel_order` and `dalideg_output_key` are stored with a run.
    """

    pretrained_cfg: dict[str, Any]
    pretrained_options: dict[str, Any]  # the arguments of `from_pretrained` that locate its other files

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model
        self.channel_order = getattr(model.config, "dalideg_channel_order", [0, 1, 2])
        self._has_class_token = any(
            name.endswith(("cls_token", "class_embedding")) for name, _ in model.named_parameters()
        )

    def compute_outputs(self, images: torch.Tensor) -> dict[str, torch.Tensor]:
        """Return each usable output as (N, C), the preferred one first."""
        if self.channel_order != [0, 1, 2]:
            images = images[:, self.channel_order]
        outputs = getattr(self.model, "get_image_features", self.model)(pixel_values=images)
        if isinstance(outputs, torch.Tensor):
            return {"image_embeds": outputs}
        usable_outputs = {
            key: outputs[key] for key in ("logits", *_EMBEDDING_KEYS) if outputs.get(key) is not None
        }
        if (hidden := usable_outputs.get("last_hidden_state")) is not None and hidden.ndim > 2:
            is_tokens = hidden.ndim == 3
            usable_outputs["last_hidden_state"] = (
                (hidden[:, 0] if self._has_class_token else hidden.mean(1))
                if is_tokens
                else hidden.mean((2, 3))
            )
        return {key: value.flatten(1) for key, value in usable_outputs.items()}

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        outputs = self.compute_outputs(images)
        return outputs[getattr(self.model.config, "dalideg_output_key", next(iter(outputs)))]


def is_local_directory(name: str) -> bool:
    return name not in MODELS and os.path.isfile(os.path.join(os.path.expanduser(name), "config.json"))


def matches_name(name: str) -> bool:
    return name.startswith(PREFIX) or is_local_directory(name)


def _describe_preprocessing(transform: ProcessorTransform) -> ModelMetadata:
    """Return the preprocessing. `crop_pct` and `interpolation` serve only random crops and other sizes."""
    transform.verify()
    mean, std, _, size = transform.pixel_map
    settings = transform.processor.to_dict()
    settings |= settings.get("data_config") or {}  # timm's
    resized_side = (settings.get("size") or {}).get("shortest_edge") or size[0]
    return ModelMetadata(
        input_size=[3, *size],
        crop_pct=settings.get("crop_pct") or size[0] / resized_side,
        interpolation="bilinear" if settings.get("resample") == 2 else "bicubic",
        mean=mean,
        std=std,
        processor=transform.settings_json,
    )


def _remove_code_keys(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return `config` without the keys by which it could name code."""
    return {
        key: _remove_code_keys(value) if isinstance(value, dict) else value
        for key, value in config.items()
        if not (
            str(key).startswith("_")
            or str(key).endswith(("implementation", "auto_map", "quantization_config"))
        )
    }


@torch.no_grad()
def _select_trained_output(model: HubModel, missing_keys: Collection[str], size: list[int]) -> str:
    """Return the first output that depends on no missing weight, by filling those weights with NaN."""
    missing_parameters = [tensor for name, tensor in model.model.named_parameters() if name in missing_keys]
    for tensor in missing_parameters:
        tensor.fill_(torch.nan)
    outputs = model.eval().compute_outputs(torch.ones(1, *size))
    for tensor in missing_parameters:
        tensor.zero_()
    for key in ["logits"] if "logits" in outputs else outputs:
        if outputs[key].isfinite().all():
            return key
    raise InputError(
        f"the checkpoint lacks weights that the model uses, such as {', '.join(sorted(missing_keys)[:3])}"
    )


def _select_model_class(transformers: Any, config: Any, is_embedding: bool) -> Any:
    if not is_embedding:
        return transformers.AutoModelForImageClassification
    projection_classes = [
        name for name in config.architectures or () if name.endswith("VisionModelWithProjection")
    ]
    return getattr(transformers, projection_classes[0]) if projection_classes else transformers.AutoModel


def _load_model(request: ModelRequest) -> nn.Module:
    transformers = import_extra("transformers", "hf")
    transformers.logging.disable_progress_bar()
    name = (
        os.path.expanduser(request.name)
        if is_local_directory(request.name)
        else request.name.removeprefix(PREFIX)
    )
    arguments = _remove_code_keys(request.arguments)
    stored_config = arguments.pop("hub_config", None)
    hub_options = {key: arguments.pop(key) for key in _HUB_ARGUMENTS if key in arguments}
    if "revision" in hub_options and is_local_directory(request.name):
        raise InputError("revision applies only to models on the Hub, not to a local directory")
    trust_options = {"trust_remote_code": request.trust_code}
    metadata = ModelMetadata()
    if (
        stored_config and stored_config["model_type"] in transformers.CONFIG_MAPPING
    ):  # a run needs no download
        config = transformers.AutoConfig.for_model(**stored_config)
    else:
        config = transformers.AutoConfig.from_pretrained(name, **trust_options, **hub_options)
        for key in arguments:
            if not hasattr(config, key):
                check_name("model argument", key, [*config.to_dict(), *_HUB_ARGUMENTS])
        config.update(arguments)
        processor = transformers.AutoImageProcessor.from_pretrained(name, **trust_options, **hub_options)
        if find_architecture_suffix(config) and not request.num_classes:
            return load_spatial_model(
                transformers, name, config, processor, request.pretrained, trust_options | hub_options
            )
        transform = ProcessorTransform.from_processor(processor)
        metadata = _describe_preprocessing(transform)
        config.dalideg_channel_order = transform.pixel_map.channel_order
        if hasattr(config, "mask_ratio"):  # a masked autoencoder masks in eval mode too
            config.mask_ratio = 0.0
    has_head = any("Classification" in architecture for architecture in config.architectures or ())
    has_head |= config.model_type == "timm_wrapper" and config.num_labels > 0
    keeps_head = has_head and request.num_classes in (None, config.num_labels)
    if keeps_head:
        is_multi_label = config.problem_type == "multi_label_classification"
        metadata = replace(
            metadata,
            label_names=[config.id2label[index] for index in range(config.num_labels)],
            num_classes=config.num_labels,
            output_kind=OutputKind.MULTI_LABEL_LOGITS.value if is_multi_label else None,
        )
    elif request.num_classes:
        config.num_labels = request.num_classes
    else:
        metadata = replace(metadata, embedding=True)
    model_class = _select_model_class(transformers, config, metadata.embedding)
    if not request.pretrained:
        is_auto = hasattr(model_class, "from_config")
        model = HubModel(
            model_class.from_config(config, dtype=torch.float32, **trust_options)
            if is_auto
            else model_class(config)
        )
    else:
        hub_model, loading_info = model_class.from_pretrained(
            name,
            config=config,
            dtype=torch.float32,
            ignore_mismatched_sizes=bool(request.num_classes) and not keeps_head,
            output_loading_info=True,
            **trust_options,
            **hub_options,
        )
        model = HubModel(hub_model)
        if keeps_head or metadata.embedding:  # otherwise the head is new, and missing by design
            hub_model.config.dalideg_output_key = _select_trained_output(
                model, loading_info["missing_keys"], metadata.input_size or []
            )
    model.pretrained_options = {"pretrained_model_name_or_path": name, **trust_options, **hub_options}
    model.pretrained_cfg = replace(
        metadata, hub_config=_remove_code_keys(model.model.config.to_dict())
    ).to_dict()
    return model


def build_model(request: ModelRequest) -> nn.Module:
    try:
        model = _load_model(request)
    except (OSError, ValueError, KeyError, TypeError, RuntimeError, ImportError) as error:
        if "trust_remote_code" in str(error):
            raise InputError(
                f"{request.name} requires custom Python code; review it, then add --trust_code"
            ) from error
        raise InputError(f"{request.name} could not be loaded: {error!s:.400}") from error
    if request.pretrained and not is_local_directory(request.name):
        mark_published(model)
    return model
