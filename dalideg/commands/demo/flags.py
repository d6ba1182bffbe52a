"""The settings of `dalideg demo`."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class DemoSettings:
    """Train on built-in digits with and without degradation, sweep both, and report.

    Attributes:
        out: Default: runs/demo, or runs/demo-2 and so on if that exists.
        epochs: The number of epochs of each of the two runs.
        device: auto, cpu, cuda or cuda:N.
    """

    out: str | None = None
    epochs: int = 6
    device: str = "auto"
