"""The sweep settings that select a task, or apply to only some tasks. This must not import torch."""

from dataclasses import dataclass

from dalideg.base.errors import check_integer, check_range


@dataclass(frozen=True, kw_only=True)
class TaskSettings:
    """Tasks.

    Attributes:
        name: classify, multilabel, detect, segment or restore. Default: the model's, else classify.
        prompt: Classify with CLIP or SigLIP, as in "a photo of a {}". Separate several prompts with |.
        output_kind: logits, probabilities, multi-label-logits or multi-label-probabilities.
            Default: as the model declares, or else inferred from its outputs.
        positive_class: Of two classes, the one to detect. Default: output 1, unless it is named like real.
        false_positive_rate: For two classes, where to read the true-positive rate. Default: 0.01.
        min_score: The score from which a detection counts as found: in failures.csv, and as the reference
            for unlabeled images. Default: 0.5.
        ignore_index: The mask value that is not scored. Default: 255, unless the masks have only 0 and 255.
        lpips: Add a restorer's LPIPS distance, with the network alex (the default), vgg or squeeze.
    """

    name: str | None = None
    prompt: str | None = None
    output_kind: str | None = None
    positive_class: str | None = None
    false_positive_rate: list[float] | None = None
    min_score: float | None = None
    ignore_index: int | None = None
    lpips: bool | str = False

    def __post_init__(self) -> None:
        check_range("min_score", self.min_score or 0, 0, 1)
        check_integer("ignore_index", self.ignore_index or 0, -(2**31), 2**31 - 1)
