"""The settings of `dalideg report`."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class ReportSettings:
    """Compare swept runs on one HTML page, with its plots and tables as files.

    Attributes:
        runs: Directories that contain a sweep, or parents of such directories.
        out: The directory for report.html, plots/ and tables/.
        title: The page's heading.
        labels: A name for each run, in order. Seeds of one experiment that share a name are averaged.
        pictures: Show some of the test images. Turn it off for private data.
    """

    runs: list[str]
    out: str
    title: str = "Scores under degradation"
    labels: list[str] | None = None
    pictures: bool = True
