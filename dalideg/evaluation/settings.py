"""The settings of a sweep: the keywords of `dalideg.sweep`, and flags of `dalideg eval`.

This module must not import torch, so that `--help` is fast.
"""

from dataclasses import dataclass
from typing import Any

from dalideg.base.errors import check_integer
from dalideg.base.settings import flatten_settings, replace_settings
from dalideg.degradations.syntax import split_mixture
from dalideg.evaluation.task_settings import TaskSettings
from dalideg.runs.settings import TrainSettings, check_cuda_graph_mode


@dataclass(frozen=True, kw_only=True)
class SampleSettings:
    """Images.

    Attributes:
        split: train, val, test or all. Default: test, else val, else all that the run did not train on.
        limit: Score only this many images, as a seeded sample stratified by class.
        seed: Seeds each image's noise, and the sample that limit selects.
        allow_overlap: Continue even if over 5 percent of the images are copies of training images.
        on_bad: error or skip. Default: the run's.
        decoder: auto, dali or indexed: the decoder of JPEG files on a GPU.
        data_root: The directory of named data sets. Default: $DALIDEG_DATA, else ~/.cache/dalideg.
        crop: pad, resized or none, overriding the model's crop. Requires image_size.
        image_size: The side length of a classifier's input, in pixels.
    """

    split: str | Any | None = None
    limit: int | None = None
    seed: int = 0
    allow_overlap: bool = False
    on_bad: str | None = None
    decoder: str = "auto"
    data_root: str | None = None
    crop: str | Any | None = None
    image_size: int | None = None


@dataclass(frozen=True, kw_only=True)
class LevelSettings:
    """Degradation.

    Attributes:
        name: One or more, as jpeg,blur+noise. Default: the run's, else jpeg.
        levels: As 10,50,90 or 10:90:20, for one degradation or chain. Default: the whole grid.
        grid: Sweep a chain of two steps over this many levels of each, for a heat map.
        degrade_at: resized or native. Default: the run's.
        engine: fused or dali.
    """

    name: list[str] | None = None
    levels: list[float] | None = None
    grid: int | None = None
    degrade_at: str | None = None
    engine: str = "fused"


@dataclass(frozen=True, kw_only=True)
class ClassifierSettings:
    """Classifiers.

    Attributes:
        mean: The normalization mean used in training, for pixels scaled to 0..1, if the model has none.
        std: The normalization standard deviation, on the same scale.
        classes: The name of each output, if the model does not list them.
        class_order: numeric or text: how numbered class directories were sorted in training.
        class_map: A CSV with the columns class and output. An output is a number, a synset or a name.
        restrict_classes: Score only the outputs of classes that the data has.
        features: Add the SSIM of this layer's clean and degraded outputs; last is the last convolution.
        ignore_labels: Score agreement with the clean prediction, as for data that has no labels.
        embedding: The outputs are embeddings, so score their cosine similarity to the clean ones.
    """

    mean: list[float] | None = None
    std: list[float] | None = None
    classes: list[str] | None = None
    class_order: str | None = None
    class_map: str | Any | None = None
    restrict_classes: bool = False
    features: str | None = None
    ignore_labels: bool = False
    embedding: bool = False


@dataclass(frozen=True, kw_only=True)
class RestorerSettings:
    """Restorers.

    Attributes:
        channels: luma or rgb, for a restorer's scores. Default: the convention for the data's layout.
        border: Pixels excluded from those scores at each edge. Default: the layout's convention.
        tile: The side length of the tiles that a restorer processes. Default: 320.
    """

    channels: str | None = None
    border: int | None = None
    tile: int | None = None


@dataclass(frozen=True, kw_only=True)
class SweepSettings:
    """Sweep.

    Attributes:
        out: The output directory. Default: the run directory, or runs/audit, runs/audit-2 and so on.
        device: auto, cpu, cuda or cuda:N.
        precision: 32, bf16, fp16 or mixed, which is fp16 with close decisions recomputed in 32 bits. auto is
            mixed for a classifier on a GPU, and otherwise 32.
        batch_size: Images per forward pass. Default: selected for the device and the image size.
        compile: Use torch.compile with frozen weights. Default: for a long mixed sweep on a GPU.
        cuda_graph: auto replays forward passes as CUDA graphs if the model allows it; true requires that.
        pictures: Save a few example images with the results, for the report.
        metric: In Python, a TorchMetrics metric or collection.
    """

    samples: SampleSettings
    degradation: LevelSettings
    classifier: ClassifierSettings
    restorer: RestorerSettings
    task: TaskSettings
    out: str | None = None
    device: str = "auto"
    precision: str | int = "auto"
    batch_size: int | None = None
    compile: bool | None = None
    cuda_graph: bool | str = "auto"
    pictures: bool = True
    metric: Any | None = None

    def __post_init__(self) -> None:
        check_integer("batch_size", 1 if self.batch_size is None else self.batch_size)
        check_cuda_graph_mode(self.cuda_graph)
        check_integer("seed", self.samples.seed, 0, 2**63 - 1)


def apply_run_defaults(settings: Any, train_settings: TrainSettings | None) -> Any:
    """Return `settings` with its unset sample and degradation options taken from `train_settings`."""
    defaults: dict[str, Any] = {"degradation": ["jpeg"], "degrade_at": "resized", "on_bad": "error"}
    if train_settings:
        defaults = {
            name: flatten_settings(train_settings)[name]
            for name in ("degrade_at", "on_bad", "data_root", "allow_overlap")
        }
        defaults["degradation"] = split_mixture(train_settings.degradation.name)
    current_values = flatten_settings(settings)
    return replace_settings(
        settings, **{name: value for name, value in defaults.items() if not current_values[name]}
    )
