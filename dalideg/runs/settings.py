"""The settings of a run, as config.yaml stores them. This module avoids torch, so that `--help` is fast.

Fields without a default take the task's default.
"""

from dataclasses import dataclass, fields
from typing import Any

from dalideg.base.data_options import DECODERS
from dalideg.base.errors import InputError, check_integer, check_name, check_range
from dalideg.base.files import FORMAT_VERSION, check_format_version
from dalideg.base.settings import flatten_settings
from dalideg.degradations.methods import Method, find_method

# Each optimizer's default learning rate and weight decay
OPTIMIZERS = {"sgd": (0.1, 5e-4), "adamw": (3e-3, 0.05), "radam": (1e-3, 1e-4), "muon": (0.02, 0.01)}

# Settings that do not alter a run's result, or whose effect is compared instead of their value
MUTABLE_ON_RESUME = (
    "out",
    "resume",
    "data",
    "data_root",
    "device",
    "precision",
    "on_bad",
    "cache_gb",
    "decoder",
    "save_every",
    "test_every",
    "cuda_graph",
    "logger",
    "tensorboard",
    "allow_overlap",
    "trust_code",
    "allow_degraded",
    "pictures",
    "format_version",
)


def check_cuda_graph_mode(mode: bool | str) -> None:
    if not isinstance(mode, bool) and mode != "auto":
        raise InputError(f"cuda_graph must be auto, true or false; got {mode!r}")


@dataclass(frozen=True, kw_only=True)
class DataSettings:
    """Data.

    Attributes:
        name: digits, cifar10, cifar100, tiny-imagenet, a directory, a table, shards, Parquet, a pack or .npz.
            A path may be a URL, such as s3://bucket/prefix.
        data_root: The directory of named datasets. Default: $DALIDEG_DATA, else ~/.cache/dalideg.
        image_size: The side length of the model's input images, or of a restorer's patches.
        crop: pad, resized, patch or none. Default: pad if all images have one size of at most 96 px.
        pad: The zero padding of the pad crop, in pixels.
        flip: Flip horizontally at random, and rotate patches. Default: on, except for digits.
        val_share: The fraction of the training split to validate on, if the data lacks val and test.
        allow_overlap: Continue even if over 5% of the test images are copies of training images.
        hold_out_copies: Hold out every copy of a held-out image too.
        allow_degraded: Harden even if the training images look noisy, blurred or heavily compressed.
        on_bad: error stops at a bad image file; skip leaves it out and lists it.
        cache_gb: Datasets up to this many GB are cached on the device. Default: 4, or more on a large GPU.
        decoder: auto, dali or indexed: the decoder of JPEG files on a GPU. Restoration decodes on the host.
        scale: A restorer's upscaling factor. Default: 4, if the degradation downscales.
        patches: The number of patches per image in an epoch of restoration.
        raw_white: The white level of a Bayer mosaic.
    """

    name: str
    data_root: str | None = None
    image_size: int | None = None
    crop: str | None = None
    pad: int = 4
    flip: bool | None = None
    val_share: float = 0.0
    allow_overlap: bool = False
    hold_out_copies: bool = True
    allow_degraded: bool = False
    on_bad: str = "error"
    cache_gb: float | None = None
    decoder: str = "auto"
    scale: int | None = None
    patches: int = 64
    raw_white: int = 1020

    def __post_init__(self) -> None:
        check_name("on_bad", self.on_bad, ("error", "skip"))
        check_name("decoder", self.decoder, DECODERS)
        check_range("val_share", self.val_share, 0, 0.9)
        check_integer("scale", 1 if self.scale is None else self.scale, 1, 16)
        check_integer("patches", self.patches, 1, 100_000)
        check_integer("raw_white", self.raw_white, 1, 65535)


@dataclass(frozen=True, kw_only=True)
class DegradationSettings:
    """Degradation.

    Attributes:
        name: jpeg, blur, noise, resize, webp, defocus, low-light, imagenet-c and more; a chain, as
            max-side=512+jpeg; a mixture, as jpeg=30..95:2,blur; or profile:P, from dalideg profile.
            Default: jpeg.
        levels: The levels to sample from, as 10,50,90 or 10:90:5. Default: the degradation's grid.
        method: clean, mixed, mixed-erase, cutblur, erase-cutblur or degraded: presets of the degraded
            fraction and the boxes. Default: cutblur.
        share_degraded: The fraction of samples that are degraded.
        clean_box: The box augmentation of clean samples: none, erase, cutblur or cutout.
        degraded_box: The box augmentation of degraded samples: none, erase, cutblur or cutout.
        box_prob: The probability of applying the box augmentation.
        cutout: The side of a cutout box, in pixels. Default: 8.
        degrade_at: resized degrades after resizing; native degrades before resizing.
        plugin: Python files to run first, which may register degradations.
        engine: fused or dali.
        transform: A file.py:factory that returns a PIL transform, such as AugMix, which is applied first.
        real_esrgan: Overrides of Real-ESRGAN's constants, by their published names.
    """

    name: str
    levels: list[float] | None = None
    method: str
    share_degraded: float | None = None
    clean_box: str | None = None
    degraded_box: str | None = None
    box_prob: float | None = None
    cutout: int | None = None
    degrade_at: str = "resized"
    plugin: list[str] | None = None
    engine: str = "fused"
    transform: str | None = None
    real_esrgan: dict[str, Any] | None = None

    @property
    def method_overrides(self) -> dict[str, Any]:
        """The settings that override the method's preset. None keeps the preset's value."""
        return {field.name: getattr(self, field.name) for field in fields(Method)}

    def resolve_method(self) -> Method:
        return find_method(self.method, **self.method_overrides)


@dataclass(frozen=True, kw_only=True)
class ModelSettings:
    """Model.

    Attributes:
        name: timm/NAME, hf/ORG/NAME, file.py:factory, or a built-in name such as vgg16 or edsr-baseline.
            Default: small-cnn.
        model_args: Passed to the model's factory, as in --model_args.width 32.
        pretrained: Start from the model's pretrained weights.
        init: Start from this run's weights.
        weights: Start from this safetensors or torch file, or FILE:KEY. A classifier's needs mean and std.
        mean: The normalization mean that --weights were trained with, for pixels scaled to 0..1.
        std: The normalization std that --weights were trained with.
        teacher: A run or a pretrained model, whose outputs and features on clean images are distilled.
        freeze: Submodules to freeze, with their batch-norm statistics; norms freezes only the statistics.
        head: roy gives a timm model the three linear layers of Roy et al. (2018).
        ntt: Put an NTT layer in front of the model.
        ntt_size: The NTT layer's kernel size.
        ntt_depth: The NTT layer's number of pairs of a frozen and a trainable filter.
    """

    name: str
    model_args: dict[str, Any] | None = None
    pretrained: bool = False
    init: str | None = None
    weights: str | None = None
    mean: list[float] | None = None
    std: list[float] | None = None
    teacher: str | None = None
    freeze: list[str] | None = None
    head: str | None = None
    ntt: bool = False
    ntt_size: int = 5
    ntt_depth: int = 1

    def __post_init__(self) -> None:
        if not self.ntt and (self.ntt_size, self.ntt_depth) != (
            ModelSettings.ntt_size,
            ModelSettings.ntt_depth,
        ):
            raise InputError("ntt_size and ntt_depth need --ntt")
        if bool(self.init) + self.pretrained + bool(self.weights) > 1:
            raise InputError("init, pretrained and weights are mutually exclusive; set only one")
        if bool(self.mean) != bool(self.std) or (self.mean and not self.weights):
            raise InputError("weights, mean and std must be set together")


@dataclass(frozen=True, kw_only=True)
class OptimizerSettings:
    """Optimizer.

    Attributes:
        epochs: Passes over the training split.
        batch_size: Images in an optimizer step, over all GPUs together. Default: 128.
        accumulate: Accumulate gradients over this many micro-batches per batch, to save memory.
        name: sgd (Nesterov), adamw, radam or muon.
        lr: The peak learning rate. Default: 0.1, 0.003, 0.001 or 0.02; a tenth of that to fine-tune.
        weight_decay: Default: 0.0005, 0.05, 0.0001 or 0.01.
        decay_all: Decay biases and norm weights too.
        momentum: The momentum of sgd and muon.
        schedule: cosine, linear or step.
        milestones: The epochs after which the step schedule decays lr. Default: at 50% and 75% of the run.
        gamma: The step schedule's decay factor.
        warmup_epochs: The length of the linear warmup. Default: a tenth of the run, and at most 5 epochs.
        clip_norm: The maximum gradient norm.
        ema: The decay of an exponential moving average of the weights, which is then tested and saved.
        rls: Random Label Smoothing: none, or on. To classify also even, and to restore also full.
        label_smoothing: The probability mass that is spread uniformly over all classes.
        mixup: The alpha of Mixup.
        cutmix: The alpha of CutMix. With both, each batch gets one of them.
    """

    epochs: int = 15
    batch_size: int
    accumulate: int = 1
    name: str = "adamw"
    lr: float
    weight_decay: float
    decay_all: bool = False
    momentum: float = 0.9
    schedule: str = "cosine"
    milestones: list[int] | None = None
    gamma: float = 0.1
    warmup_epochs: float | None = None
    clip_norm: float | None = None
    ema: float | None = None
    rls: str = "none"
    label_smoothing: float = 0.0
    mixup: float | None = None
    cutmix: float | None = None

    def __post_init__(self) -> None:
        check_name("optimizer", self.name, OPTIMIZERS)
        check_name("schedule", self.schedule, ("cosine", "linear", "step"))
        check_integer("epochs", self.epochs)
        check_integer("batch_size", self.batch_size)
        check_integer("accumulate", self.accumulate, 1, self.batch_size)
        for name in ("ema", "momentum", "gamma", "label_smoothing"):
            check_range(name, getattr(self, name) or 0, 0, 1)
        for name in ("lr", "weight_decay", "warmup_epochs", "clip_norm", "mixup", "cutmix"):
            check_range(name, getattr(self, name) or 0, 0)
        if self.label_smoothing and self.rls != "none":
            raise InputError("rls and label_smoothing are mutually exclusive; set only one")
        for milestone in self.milestones or ():
            check_integer("each value of milestones", milestone)
        if self.name == "muon" and self.momentum == 1:
            raise InputError("momentum must be below 1 for optimizer muon")
        if self.milestones and self.schedule != "step":
            raise InputError(f"milestones requires schedule 'step'; got {self.schedule!r}")


@dataclass(frozen=True, kw_only=True)
class RunSettings:
    """Run.

    Attributes:
        out: The run directory. Default: a name under runs/ that is derived from the main settings.
        resume: Continue from the run directory's last state, or start a new run if it has none.
        task: classify, multilabel or restore, whose defaults are edsr-baseline, method degraded and
            batch_size 16.
        seed: Sets the initial weights, the order and every sample's augmentation.
        device: auto, cpu, cuda or cuda:N.
        precision: auto, 32, bf16 or fp16.
        compile: Use torch.compile.
        cuda_graph: auto replays each step as a CUDA graph if the model allows it; true requires that.
        deterministic: Make GPU results bitwise reproducible, at some cost in speed.
        test_every: Epochs between passes over the test split. With 0, only the last epoch is tested.
        save_every: Seconds between saves of the state within an epoch.
        logger: Also log to these experiment trackers: tensorboard, mlflow and wandb.
        tensorboard: The same as --logger tensorboard.
        pictures: Show a few of the images in hardening's report.
        trust_code: Execute the Python files that a run from another machine names.
        format_version: Written into a run's config.yaml.
    """

    out: str | None = None
    resume: bool = False
    task: str = "classify"
    seed: int = 0
    device: str = "auto"
    precision: str | int = "auto"
    compile: bool = False
    cuda_graph: bool | str = "auto"
    deterministic: bool = False
    test_every: int = 1
    save_every: float = 300.0
    logger: list[str] | None = None
    tensorboard: bool = False
    pictures: bool = True
    trust_code: bool = False
    format_version: int = FORMAT_VERSION

    def __post_init__(self) -> None:
        check_format_version(self.format_version, "the config")
        check_range("save_every", self.save_every, 0)
        check_integer("test_every", self.test_every, 0)
        check_cuda_graph_mode(self.cuda_graph)


@dataclass(frozen=True, kw_only=True)
class TrainSettings:
    """Train a classifier or a restorer under degradation.

    Examples:
        dalideg train --data cifar10 --degradation jpeg,blur --out runs/first
        dalideg train --data photos --model timm/resnet18 --pretrained --epochs 5 --out runs/tuned
    """

    data: DataSettings
    degradation: DegradationSettings
    model: ModelSettings
    optimizer: OptimizerSettings
    run: RunSettings

    def get_experiment_settings(self) -> dict[str, Any]:
        """Return the flat settings that affect the weights. Equal results mean the same experiment."""
        method = self.degradation.resolve_method()
        ignored = {
            *MUTABLE_ON_RESUME,
            *self.degradation.method_overrides,
            "compile",
            "deterministic",
            "hold_out_copies",
        }
        ignored -= {"data", "precision"}
        if not method.degrades:
            ignored |= {"degradation", "levels", "plugin"}
        settings = flatten_settings(self) | {
            "method": method.canonicalize(),
            "precision": str(self.run.precision),
        }
        settings["decay_all"] = self.optimizer.decay_all and self.optimizer.weight_decay > 0
        return {name: value for name, value in settings.items() if name not in ignored}
