"""The settings of `dalideg profile`."""

from dataclasses import dataclass
from typing import ClassVar

from dalideg.base.errors import check_integer
from dalideg.evaluation.settings import ClassifierSettings


@dataclass(frozen=True, kw_only=True)
class ProfileSettings:
    """Estimate how degraded production images are, and a model's accuracy on them.

    Attributes:
        data: The production images, at the size at which they are stored. Labels are not read.
        reference: Clean images of similar content. With --model, they need labels.
        out: The output directory, P in --degradation profile:P. Default: runs/profile, runs/profile-2, ...
        model: A run, or a pretrained classifier: timm/NAME, hf/ORG/NAME, FILE.onnx or file.py:factory.
        weights: A safetensors or torch file for the model. Default: its pretrained weights.
        num_classes: The output count of a model loaded with weights. Default: the reference's class count.
        image_size: The side of the model's input, in pixels. Default: the model's.
        split: The reference's split: train, val, test or all. Default: as in eval.
        limit: The most images of each set that the model scores and the check compares.
        fit_examples: The number of degraded crops on which the estimator is fitted.
        seed: Seeds the estimator, the replay and the samples.
        pictures: Show some of the images on the page. Turn it off for private data.
        on_bad: error stops at a bad image file; skip omits it and lists it.
        allow_overlap: Continue even if over 5 percent of the reference are copies of training images.
        device: auto, cpu, cuda or cuda:N.
        precision: The model's precision: 32, auto, bf16 or fp16.
        batch_size: Images per forward pass. Default: selected for the device and the input size.
        data_root: The directory of named datasets.
        plugin: Python files to run first, which may register readers and models.
        trust_code: Execute the Python files of an untrusted run or a Hugging Face model.

    Examples:
        dalideg profile --data uploads --reference photos --out phone
        dalideg profile --data uploads --reference photos --model timm/resnet18.a1_in1k --out phone
    """

    data: str
    reference: str
    out: str | None = None
    model: str | None = None
    weights: str | None = None
    num_classes: int | None = None
    image_size: int | None = None
    split: str | None = None
    limit: int = 2000
    fit_examples: int = 14400
    seed: int = 0
    pictures: bool = True
    on_bad: str = "error"
    allow_overlap: bool = False
    device: str = "auto"
    precision: str | int = "32"
    batch_size: int | None = None
    data_root: str | None = None
    plugin: list[str] | None = None
    trust_code: bool = False
    classifier: ClassifierSettings

    hidden_flags: ClassVar = ("features", "ignore_labels", "embedding")

    def __post_init__(self) -> None:
        check_integer("limit", self.limit)
        check_integer("fit_examples", self.fit_examples, 64, 1_000_000)
        check_integer("batch_size", 1 if self.batch_size is None else self.batch_size)
        check_integer("seed", self.seed, 0, 2**63 - 1)
