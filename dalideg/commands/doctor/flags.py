"""The settings of `dalideg doctor`."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class DoctorSettings:
    """Check this machine's setup and each engine's pixels, or with --data every file of a data set.

    Attributes:
        data: As in train. Its classes, sizes and bad files are listed.
        data_root: Where named data sets are kept.
        device: auto, cpu, cuda or cuda:N.
    """

    data: str | None = None
    data_root: str | None = None
    device: str = "auto"
