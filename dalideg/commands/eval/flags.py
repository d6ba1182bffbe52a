"""The settings of `dalideg eval`."""

from dataclasses import dataclass

from dalideg.base.errors import InputError
from dalideg.base.settings import flatten_settings
from dalideg.evaluation.settings import SweepSettings


@dataclass(frozen=True, kw_only=True)
class EvalSettings:
    """Sweep a run's model, or any others, over the levels of one or more degradations.

    Attributes:
        run: The run directory.
        data: Default: the run's.
        checkpoint: last, or best by the validation split.
        model: Without a run: one or more of timm/NAME, hf/ORG/NAME, its local directory,
            torchvision/NAME, spandrel/FILE.pth, FILE.onnx and file.py:factory.
            With a run: the new path of its model file.
        weights: For each model, a safetensors or torch file, or FILE:KEY. Default: its pretrained weights.
        num_classes: The output count of a model loaded with weights. Default: the data's class count.
        scale: For --task restore, the argument of a factory that needs one.
        plugin: Python files to run first, which may register degradations. Default: the run's.
        trust_code: Execute the Python files of an untrusted run or a Hugging Face model.
        report: Write report.html too.
        logger: Log the results to tensorboard, mlflow or wandb. Default: where you logged that directory.

    Examples:
        dalideg eval runs/first --degradation jpeg,blur
        dalideg eval --model timm/resnet18.a1_in1k,hf/microsoft/resnet-50 --data photos --levels 10,50
        dalideg eval --model hf/facebook/detr-resnet-50 --data instances_val2017.json --degradation coco-c
    """

    run: str | None = None
    data: str | None = None
    checkpoint: str = "last"
    model: list[str] | None = None
    weights: list[str] | None = None
    num_classes: int | None = None
    scale: int | None = None
    plugin: list[str] | None = None
    trust_code: bool = False
    report: bool = True
    logger: list[str] | None = None
    sweep: SweepSettings

    def __post_init__(self) -> None:
        if not self.run and not (self.model and self.data):
            raise InputError("pass a run directory, or both --model and --data")
        for name in ("weights", "num_classes", "scale", "mean", "std"):
            if self.run and flatten_settings(self)[name] is not None:
                raise InputError(f"--{name} applies only to --model without a run; a run stores its {name}")
        if self.run and len(self.model or ()) > 1:
            raise InputError(
                "with a run, --model takes one model file; to evaluate several models, omit the run"
            )
        if self.weights and len(self.weights) != len(self.model or ()):
            raise InputError(
                f"--weights needs one file per model; got {len(self.weights)} "
                f"for {len(self.model or ())} models"
            )
