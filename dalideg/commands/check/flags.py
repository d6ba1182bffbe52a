"""The settings of `dalideg check`."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class CheckSettings:
    """Pass or fail a sweep, for CI. The status is 0 for a pass, 1 otherwise, and 2 for bad input.

    Attributes:
        results: A directory that contains a sweep, or a parent of such directories.
        at: clean, jpeg, jpeg=30 or jpeg=30..95, and for a chain blur+jpeg@0.5. Default: every level.
        min: The minimum score that passes.
        max: The maximum, for a score such as ece.
        metric: A column of curve.csv. Default: the first score.
        baseline: A sweep of the same images. A drop fails if its whole interval is beyond the tolerance.
        tolerance: Default: 0.005, or for PSNR 0.05 dB.
        margin: The outcome is inconclusive unless the images rule out a mean drop of this much.
            Default: the tolerance plus 0.015, or for PSNR plus 0.15 dB.
        rules: A YAML file that lists several such rules under `rules`.
        json: Write the outcomes to this file too.

    Examples:
        dalideg check runs/new --at jpeg=30 --min 0.7
        dalideg check runs/new --baseline runs/old
    """

    results: str
    at: list[str] | None = None
    min: float | None = None
    max: float | None = None
    metric: str | None = None
    baseline: str | None = None
    tolerance: float | None = None
    margin: float | None = None
    rules: str | None = None
    json: str | None = None
