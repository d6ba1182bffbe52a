"""`dalideg report`."""

from pathlib import Path

from dalideg.commands.report.flags import ReportSettings
from dalideg.report.page import write_report


def run(settings: ReportSettings) -> None:
    write_report(
        settings.runs, Path(settings.out), settings.title, labels=settings.labels, pictures=settings.pictures
    )
