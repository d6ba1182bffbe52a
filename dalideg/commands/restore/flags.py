"""The settings of `dalideg restore`."""

from dataclasses import dataclass

from dalideg.base.errors import check_name
from dalideg.commands.apply_settings import ApplySettings


@dataclass(frozen=True, kw_only=True)
class RestoreSettings(ApplySettings):
    """Apply a run's restorer, or a published one, to image files.

    Attributes:
        run: The run directory. Omit it to name the restorer with --model.
        model: Without a run: spandrel/FILE.pth or file.py:factory. With one: its moved file.py:factory.
        weights: Without a run: the weights of --model, as a safetensors or torch file, or FILE:KEY.
        scale: Without a run: the argument of a factory that needs one.
        out: The directory for the restored images, which are PNG files.
        tile: The side of a tile, in input pixels. Default: 320.

    Examples:
        dalideg restore runs/dejpeg photo.jpg --out restored
        dalideg restore --model spandrel/4x.pth photos --out enlarged
    """

    images: list[str] | None = None  # type: ignore[assignment]  # without a run, the first is parsed as `run`
    out: str
    weights: str | None = None
    scale: int | None = None
    tile: int | None = None

    def __post_init__(self) -> None:
        check_name("on_bad", self.on_bad, ("error", "skip"))
