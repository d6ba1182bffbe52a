"""Build the initial model: random, pretrained, or with another run's weights."""

import inspect
import logging
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import nn

from dalideg.base.distributed import DistributedContext
from dalideg.base.errors import InputError
from dalideg.base.precision import has_amx
from dalideg.models.checkpoints import load_weights
from dalideg.models.create import create_model
from dalideg.models.metadata import ModelMetadata, get_metadata
from dalideg.models.placement import check_bf16_gradients, move_to_device
from dalideg.models.published import get_trusted_metadata
from dalideg.models.sources.timm_models import get_architecture_metadata
from dalideg.runs import run_directory as runs
from dalideg.runs.settings import ModelSettings

logger = logging.getLogger("dalideg")

_RESERVED_MODEL_ARGS = {*inspect.signature(create_model).parameters, "channels", "scale"}


def get_model_options(settings: ModelSettings) -> dict[str, Any]:
    """Return the keyword arguments for `create_model` that `settings` sets."""
    names = (["head"] if settings.head else []) + (["ntt", "ntt_size", "ntt_depth"] if settings.ntt else [])
    if reserved := (settings.model_args or {}).keys() & _RESERVED_MODEL_ARGS:
        raise InputError(f"model_args cannot set {min(reserved)}; a flag or the data determines it")
    return {**(settings.model_args or {}), **{name: getattr(settings, name) for name in names}}


def read_initial_metadata(settings: ModelSettings, trust_code: bool = False) -> ModelMetadata:
    """Return the metadata of the initial weights, as far as it is known before the model is built."""
    if settings.init:
        return runs.read_weights(Path(settings.init))[0]
    if settings.weights:
        return ModelMetadata(mean=settings.mean, std=settings.std)
    if not settings.pretrained or settings.name.startswith("timm/"):
        return get_architecture_metadata(settings.name) if settings.pretrained else ModelMetadata()
    with suppress(InputError), torch.random.fork_rng(devices=[]):  # the real build reports any error
        model = create_model(
            settings.name, pretrained=True, trust_code=trust_code, **settings.model_args or {}
        )
        return get_trusted_metadata(model)
    return ModelMetadata()


def prepare_model(model: nn.Module, dummy_input: torch.Tensor, precision: str) -> None:
    """Move `model` to the device of `dummy_input`. On a CPU with AMX, verify its bf16 gradients."""
    move_to_device(model.eval(), dummy_input)
    if precision == "bf16" and dummy_input.device.type == "cpu" and has_amx():
        check_bf16_gradients(model, dummy_input)


def build_initial_model(
    settings: ModelSettings,
    ranks: DistributedContext,
    resumed: ModelMetadata | None,
    classes: tuple[str, ...] | None,
    **model_kwargs: Any,
) -> tuple[nn.Module, ModelMetadata]:
    """Return the model, with the options that build it again and the mean and std that its weights expect."""
    pretrained = settings.pretrained and not resumed
    initial, weights = resumed or ModelMetadata(), None
    if settings.init and not resumed:
        initial, weights = ranks.run_on_main(lambda: runs.read_weights(settings.init or ""))
    options = {key: value for key, value in initial.model_options.items() if key in ("hub_config", "gated")}
    options |= get_model_options(settings)
    class_count = len(classes) if classes else None
    model = ranks.run_main_first(
        lambda: create_model(settings.name, class_count, pretrained=pretrained, **options, **model_kwargs)
    )
    if weights is not None:
        _load_run_weights(model, weights, initial, classes, settings)
    elif settings.weights and not resumed:
        load_weights(model, settings.name, settings.weights)
        initial = read_initial_metadata(settings)
    elif pretrained:
        initial = get_metadata(model)
    if hub_config := get_metadata(model).hub_config:
        options["hub_config"] = hub_config
    return model, ModelMetadata(mean=initial.mean, std=initial.std, model_options=options)


def _strip_wrapper_prefix(key: str) -> str:
    return re.sub(r"^(model\.)+", "", key)


def _load_run_weights(
    model: nn.Module,
    weights: dict[str, torch.Tensor],
    metadata: ModelMetadata,
    classes: tuple[str, ...] | None,
    settings: ModelSettings,
) -> None:
    """Load a run's `weights`, except for layers that depend on a changed class count or scale."""
    full_keys = {_strip_wrapper_prefix(key): key for key in model.state_dict()}
    model_state, weights = (
        {_strip_wrapper_prefix(key): value for key, value in state_dict.items()}
        for state_dict in (model.state_dict(), weights)
    )
    model_state = {
        key: value for key, value in model_state.items() if key in weights or not key.startswith("ntt.")
    }
    mismatched_keys = {
        key for key in model_state.keys() & weights.keys() if model_state[key].shape != weights[key].shape
    }
    unpaired_keys = model_state.keys() ^ weights.keys()
    if classes:
        class_counts = len(metadata.label_names or ()), len(classes)
        reinitialized_keys = {
            key
            for key in mismatched_keys
            if (len(weights[key]), len(model_state[key])) == class_counts
            and class_counts[0] != class_counts[1]
        }
    else:
        reinitialized_keys = {
            key for key in mismatched_keys | unpaired_keys if {"head", "tail"} & set(key.split("."))
        }
    if invalid_keys := sorted((unpaired_keys | mismatched_keys) - reinitialized_keys):
        raise InputError(
            f"{settings.init} is a run of {metadata.model}, "
            f"and its {invalid_keys[0]} does not fit {settings.name}"
        )
    if reinitialized_keys & model_state.keys():
        difference = "classes differ from those" if classes else "scale differs from that"
        logger.warning(
            "The %s of %s, so %s are reinitialized.",
            difference,
            settings.init,
            ", ".join(sorted(reinitialized_keys & model_state.keys())),
        )
    model.load_state_dict(
        {full_keys[key]: value for key, value in weights.items() if key not in reinitialized_keys},
        strict=False,
    )
