"""The settings of `dalideg preview`."""

from dataclasses import dataclass

from dalideg.base.errors import check_integer


@dataclass(frozen=True, kw_only=True)
class PreviewSettings:
    """Save a labeled grid of what a network will see, by level and by method.

    Attributes:
        data: As in train.
        out: The PNG file. Default: runs/preview/preview.png, or runs/preview-2 and so on if that exists.
        degradation: As in train.
        levels: The levels shown, and drawn from. Default: five are shown, and all the grid is drawn from.
        crop: pad, resized, patch or none, as in train.
        degrade_at: resized or native.
        count: How many training images are shown.
        seed: As in train. The rows of methods are that run's first epoch.
        image_size: The side of the images that the model sees.
        data_root: Where named data sets are kept.
        plugin: Python files to run first, which may register degradations.
        engine: fused or dali.
        device: auto, cpu, cuda or cuda:N.
    """

    data: str
    out: str | None = None
    degradation: str = "jpeg"
    levels: list[float] | None = None
    crop: str | None = None
    degrade_at: str = "resized"
    count: int = 8
    seed: int = 0
    image_size: int | None = None
    data_root: str | None = None
    plugin: list[str] | None = None
    engine: str = "fused"
    device: str = "auto"

    def __post_init__(self) -> None:
        check_integer("count", self.count, 1, 32)
