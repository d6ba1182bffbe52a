"""The settings of `dalideg predict`."""

from dataclasses import dataclass

from dalideg.base.errors import check_integer
from dalideg.commands.apply_settings import ApplySettings


@dataclass(frozen=True, kw_only=True)
class PredictSettings(ApplySettings):
    """Write each image's predicted class as CSV.

    Attributes:
        out: A new file. Default: standard output.
        top: The number of classes listed per image, most probable first. Default: 1, and for a
            multi-label model also every other class with a probability above 0.5.
        batch_size: Images per forward pass.
    """

    out: str | None = None
    top: int | None = None
    batch_size: int = 128

    def __post_init__(self) -> None:
        check_integer("top", 1 if self.top is None else self.top)
        check_integer("batch_size", self.batch_size)
