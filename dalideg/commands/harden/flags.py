"""The flags of `dalideg harden`: those of `train`, with a run or a pretrained model as `--model`."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

from dalideg.base.errors import InputError
from dalideg.base.flags import ConfigLayer, parse_flags
from dalideg.base.recipes import merge_configs
from dalideg.base.settings import flatten_settings
from dalideg.base.trust import check_trusted
from dalideg.runs.settings import TrainSettings


@dataclass(frozen=True, kw_only=True)
class HardenSettings(TrainSettings):
    """Make a model more robust to degradation while keeping its clean accuracy, without labels.

    Attributes:
        model: A run, or a pretrained model: timm/NAME, hf/ORG/NAME or file.py:factory.
        degradation: A degradation, chain, mixture or profile:P.
            Default: jpeg=1..50:2,blur=0.5..4,noise=5..50.
        epochs: Passes over the training split. Default: 10.
        batch_size: Images in an optimizer step, over all GPUs together. Default: 32.
        lr: The peak learning rate. Default: 0.0003 for adamw, 0.01 for sgd and 0.0001 for radam.
        weight_decay: Default: 0.
        image_size: The side of the training crops. The input size is unchanged. Default: the model's.
        crop: pad, resized, patch or none, for training. Default: the model's.
        pad: The zero padding of the pad crop, in pixels. Default: 0.
        val_share: The fraction of the training split to validate on, if the data has no val. Default: 0.1.

    Examples:
        dalideg harden --model timm/resnet18.a1_in1k --data photos --out runs/hard
        dalideg harden --model runs/first --data cifar10 --degradation jpeg=1..40 --out runs/hard
    """

    hidden_flags: ClassVar = (
        *("task", "method", "share_degraded", "clean_box", "real_esrgan", "scale", "patches", "raw_white"),
        *("pretrained", "init", "teacher", "freeze", "rls", "label_smoothing", "mixup", "cutmix"),
    )


def parse_harden(arguments: Sequence[str]) -> TrainSettings:
    layers = parse_flags("harden", HardenSettings, arguments)
    config = merge_configs(*layers)
    if config.get("task", "harden") != "harden" or not (config.get("model") or config.get("resume")):
        raise InputError("harden requires --model, a run or a pretrained model, and does not accept --task")
    from dalideg.tasks import load_train_settings  # it imports torch, which --help must not need

    return load_train_settings(
        *layers, {"task": "harden"}, _resolve_initial_weights(config) if config.get("model") else {}
    )


def _resolve_initial_weights(config: ConfigLayer) -> ConfigLayer:
    """Return the settings that load the weights of `config["model"]`, a run or a pretrained model."""
    from dalideg.runs import run_directory as runs

    run_directory = Path(config["model"]).expanduser()
    if not (run_directory / runs.CONFIG_FILE).is_file():
        return {} if config.get("weights") or config.get("init") else {"pretrained": True}
    run_config = flatten_settings(runs.read_settings(run_directory))
    if not config.get("trust_code"):
        check_trusted(run_directory, runs.list_code_files({"model": run_config["model"]}))
    return {
        key: run_config[key] for key in ("model", "model_args", "head", "ntt", "ntt_size", "ntt_depth")
    } | {"init": str(run_directory)}
