"""Create the optimizer, and compute the learning-rate schedule."""

import math
from typing import Any

import torch
from torch import nn

from dalideg.runs.settings import OptimizerSettings
from dalideg.training.radam import FusedRAdam

FUSED_DEVICE_TYPES = ("cuda",)  # their optimizers keep `lr` and the step count in tensors, for CUDA graphs
MUON_FALLBACK_LR_SCALE = 0.15  # the lr of the parameters that Muon leaves to Adam, relative to its own


def _find_head_parameters(model: nn.Module) -> set[nn.Parameter]:
    """Return the parameters of the last linear or convolutional layer, which is usually the output layer."""
    layers = [module for module in model.modules() if isinstance(module, nn.Linear | nn.Conv2d)]
    return set(layers[-1].parameters()) if layers else set()


def _build_parameter_groups(model: nn.Module, settings: OptimizerSettings) -> list[dict[str, Any]]:
    """Group trainable parameters by weight decay, by their module's `lr_scale`, and by Muon's use."""
    skips_vector_decay = settings.weight_decay > 0 and not settings.decay_all
    adam_parameters = _find_head_parameters(model) if settings.name == "muon" else set()
    lr_scales = {
        parameter: module.lr_scale
        for module in model.modules()
        if hasattr(module, "lr_scale")
        for parameter in module.parameters()
    }
    groups: dict[Any, dict[str, Any]] = {}
    for parameter in model.parameters():
        if parameter.requires_grad:
            options: dict[str, Any] = (
                {"weight_decay": 0.0} if skips_vector_decay and parameter.ndim < 2 else {}
            )
            options |= {"lr_scale": lr_scales[parameter]} if parameter in lr_scales else {}
            options |= {"use_fallback": True} if parameter in adam_parameters else {}
            groups.setdefault(repr(options), options | {"params": []})["params"].append(parameter)
    return list(groups.values())


def create_optimizer(
    model: nn.Module, settings: OptimizerSettings, device: torch.device
) -> torch.optim.Optimizer:
    parameter_groups = _build_parameter_groups(model, settings)
    # A fused step reads the fp16 scaler's overflow flag on the GPU, which avoids a host synchronization.
    fused = device.type in FUSED_DEVICE_TYPES or None
    if fused:
        for group in parameter_groups:
            group["lr"] = torch.tensor(float(settings.lr), device=device)
    optimizer = _instantiate_optimizer(parameter_groups, settings, fused)
    vars(optimizer)["_warned_capturable_if_run_uncaptured"] = True  # eager steps precede each capture
    return optimizer


def _instantiate_optimizer(
    parameter_groups: list[dict[str, Any]], settings: OptimizerSettings, fused: bool | None
) -> torch.optim.Optimizer:
    if settings.name == "sgd":
        nesterov = settings.momentum > 0
        sgd = torch.optim.SGD(
            parameter_groups,
            settings.lr,
            settings.momentum,
            weight_decay=settings.weight_decay,
            nesterov=nesterov,
            fused=fused,
        )
        if nesterov:
            # The fused step leaves these uninitialized if the fp16 scaler skips the first step.
            for group in parameter_groups:
                for parameter in group["params"]:
                    sgd.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
        return sgd
    if settings.name == "adamw":
        return torch.optim.AdamW(
            parameter_groups,
            settings.lr,
            weight_decay=settings.weight_decay,
            fused=fused,
            capturable=bool(fused),
        )
    if settings.name == "muon":
        from timm.optim import Muon

        return Muon(
            parameter_groups,
            settings.lr,
            settings.weight_decay,
            settings.momentum,
            nesterov=True,
            adjust_lr_fn="original",
            fallback_lr_scale=MUON_FALLBACK_LR_SCALE,
            capturable=bool(fused),
        )
    if fused:
        return FusedRAdam(parameter_groups, settings.lr, settings.weight_decay)
    return torch.optim.RAdam(
        parameter_groups, settings.lr, weight_decay=settings.weight_decay, decoupled_weight_decay=True
    )


def set_learning_rate(optimizer: torch.optim.Optimizer, lr: float) -> None:
    for group in optimizer.param_groups:
        group_lr = lr * group.get("lr_scale", 1)
        if isinstance(group["lr"], torch.Tensor):
            group["lr"].fill_(group_lr)
        else:
            group["lr"] = group_lr


def load_optimizer_state(optimizer: torch.optim.Optimizer, state: dict[str, Any]) -> None:
    """Load each parameter's state, and keep the groups' options, which select the implementation."""
    groups = [
        group | {"params": stored["params"]}
        for group, stored in zip(optimizer.param_groups, state["param_groups"], strict=True)
    ]
    optimizer.load_state_dict({"state": state["state"], "param_groups": groups})


def compute_learning_rate(settings: OptimizerSettings, step: int, steps_per_epoch: int) -> float:
    """Return the learning rate at the zero-based optimizer `step`."""
    warmup_epochs = min(settings.epochs / 10, 5) if settings.warmup_epochs is None else settings.warmup_epochs
    warmup_steps = round(warmup_epochs * steps_per_epoch)
    total_steps = settings.epochs * steps_per_epoch
    if step < warmup_steps:
        return settings.lr * (step + 1) / warmup_steps
    if settings.schedule == "cosine":
        return (
            settings.lr * (1 + math.cos(math.pi * (step - warmup_steps) / (total_steps - warmup_steps))) / 2
        )
    if settings.schedule == "linear":
        return settings.lr * (total_steps - step) / (total_steps - warmup_steps)
    milestones = (
        (settings.epochs / 2, settings.epochs * 3 / 4) if settings.milestones is None else settings.milestones
    )
    return settings.lr * settings.gamma ** sum(step >= epoch * steps_per_epoch for epoch in milestones)
