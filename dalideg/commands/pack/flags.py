"""The settings of `dalideg pack`."""

from dataclasses import dataclass

from dalideg.base.errors import InputError, check_integer, check_name

DEFAULT_SHORT_SIDE = 256


@dataclass(frozen=True, kw_only=True)
class PackSettings:
    """Write a dataset into one file, which --data reads faster.

    Attributes:
        data: The dataset, in any format that train accepts.
        out: The output directory, which must not exist.
        encoding: raw stores decoded pixels; jpeg stores the files unchanged, with an index for GPU decoding.
        short_side: raw downscales larger images to this shorter side. Default: 256. 0 keeps every size.
        on_bad: error stops at a bad image file; skip omits it and lists it.
        data_root: The directory of named datasets.
        plugin: Python files to run first, which may register readers.
    """

    data: str
    out: str
    encoding: str = "raw"
    short_side: int | None = None
    on_bad: str = "error"
    data_root: str | None = None
    plugin: list[str] | None = None

    def __post_init__(self) -> None:
        check_name("encoding", self.encoding, ("raw", "jpeg"))
        check_integer("short_side", self.short_side or 0, 0, 1 << 16)
        if self.short_side and self.encoding == "jpeg":
            raise InputError(
                f"short_side {self.short_side} needs encoding raw, since encoding jpeg stores files unchanged"
            )
