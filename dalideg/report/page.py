"""Write the report: a self-contained HTML page, and its plots and tables as separate files."""

import base64
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from matplotlib import rc_context

from dalideg.base.files import encode_figure, encode_json
from dalideg.evaluation.plots import replace_unprintable, without_mathtext
from dalideg.report.corruptions import build_corruption_tables
from dalideg.report.figures import Plot, build_section_plots, get_score_limits
from dalideg.report.gallery import build_gallery
from dalideg.report.markup import Table, render_template
from dalideg.report.method import build_method_table, describe_method
from dalideg.report.series import Cohort, Section, build_cohorts, read_runs
from dalideg.report.tables import build_findings, build_overview_table, build_section_tables
from dalideg.report.verdict import build_model_table, build_verdict, sort_cohort
from dalideg.runs.output_directory import OutputDirectory
from dalideg.runs.sweep_writing import remove_report
from dalideg.runs.sweeps import REPORT_INDEX_FILE, REPORT_PAGE_FILE

MAX_FULL_SECTIONS = 6  # with more than this, each has only its main plots
MAX_GALLERIES = 20
MAX_SUMMARY_PLOTS = 3


class _ReportFiles:
    """Buffers the plots and tables, so that nothing is written unless every file is replaceable."""

    def __init__(self) -> None:
        self._contents: dict[str, bytes] = {}

    def add_plot(self, prefix: str, plot: Plot) -> dict[str, str]:
        stem = prefix + plot.name
        self._contents[f"plots/{stem}.png"] = encode_figure("png", plot.figure, dpi=150)
        plot.figure.set_layout_engine("none")  # reuse the layout, which dominates rendering time
        with rc_context({"svg.hashsalt": "dalideg", "pdf.fonttype": 42}):  # publishers refuse type 3 fonts
            self._contents[f"plots/{stem}.pdf"] = encode_figure(
                "pdf", plot.figure, metadata={"CreationDate": None}
            )
            svg = self._contents[f"plots/{stem}.svg"] = encode_figure(
                "svg", plot.figure, metadata={"Date": None}
            )
        return {
            "name": plot.name,
            "caption": plot.caption,
            "stem": stem,
            "svg": base64.b64encode(svg).decode(),
        }

    def add_table(self, prefix: str, table: Table) -> dict[str, Any]:
        stem = prefix + table.name
        self._contents |= {
            f"tables/{stem}.{suffix}": content for suffix, content in table.encode_files().items()
        }
        return {**vars(table), "stem": stem}

    def write(self, output_directory: OutputDirectory, page: str) -> None:
        """Replace any previous report in `output_directory`."""
        contents = {
            **self._contents,
            REPORT_INDEX_FILE: encode_json({"files": list(self._contents)}),
            REPORT_PAGE_FILE: page.encode(),
        }
        output_directory.check_replaceable(*contents)
        remove_report(output_directory)
        for name, content in contents.items():
            output_directory.write(name, content)


def _print_table(title: str, table: Table) -> None:
    print(title)
    lines = [table.header, *table.rows]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    print(*("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines), "", sep="\n")


class _ContextBuilder:
    """Builds the template context, prints the summary, and collects the files."""

    def __init__(self, pictures: bool, prints_tables: bool) -> None:
        self.files = _ReportFiles()
        self._pictures = pictures
        self._prints_tables = prints_tables
        self._color_indices: dict[str, int] = {}
        self._remaining_galleries = MAX_GALLERIES if pictures else 0

    def _build_gallery(self, section: Section, label: str | None) -> dict[str, Any] | None:
        """Return the gallery of the series called `label`, or else of the first series."""
        if not self._remaining_galleries:
            return None
        self._remaining_galleries -= 1
        series = next(
            (candidate for candidate in section.series if candidate.label == label),
            section.series[0],
        )
        return build_gallery(series, section)

    def build_cohort(self, cohort: Cohort, file_prefix: str) -> dict[str, Any]:
        print(f"\n{cohort.title}")
        content: dict[str, Any] = {"title": cohort.title, "method": describe_method(cohort)}
        verdict = build_verdict(cohort)
        if verdict:
            models = build_model_table(verdict)
            content |= {
                "answers": verdict.answers,
                "models": models and self.files.add_table(file_prefix, models),
                "weakest": verdict.sections[0].title,
                "pictures": self._build_gallery(verdict.sections[0], verdict.pick.label),
            }
        main_plots_only = len(cohort.sections) > MAX_FULL_SECTIONS
        score_limits = get_score_limits(cohort.sections)
        content["sections"] = [
            self._build_section(section, file_prefix, main_plots_only, content.get("weakest"), score_limits)
            for section in cohort.sections
        ]
        content["plots"] = [
            plot
            for summarized in (verdict.sections[:MAX_SUMMARY_PLOTS] if verdict else ())
            for section in content["sections"]
            for plot in section["plots"]
            if (section["title"], plot["name"]) == (summarized.title, "curves")
        ]
        corruptions = list(build_corruption_tables(cohort))
        summary = build_overview_table(cohort)
        if summary and self._prints_tables and not corruptions:
            _print_table(summary.heading, summary)
        tables = filter(None, [*corruptions, summary, build_method_table(cohort)])
        for answer in verdict.answers if verdict else ():
            print(answer)
        return content | {"tables": [self.files.add_table(file_prefix, table) for table in tables]}

    def _build_section(
        self,
        section: Section,
        file_prefix: str,
        main_plots_only: bool,
        summary_section_title: str | None,
        score_limits: tuple[float, float] | None,
    ) -> dict[str, Any]:
        prefix = file_prefix + re.sub(r"[^\w+.-]+", "-", section.title)[:120] + "-"
        tables = build_section_tables(section)
        if self._prints_tables and not main_plots_only:
            _print_table(f"{section.title}: {tables[0].heading}", tables[0])
        plots = build_section_plots(
            section, self._color_indices, self._pictures, main_plots_only, score_limits
        )
        return {
            "title": section.title,
            "anchor": prefix[:-1],
            "findings": build_findings(section),
            "tables": [self.files.add_table(prefix, table) for table in tables],
            "plots": [self.files.add_plot(prefix, plot) for plot in plots],
            "pictures": None
            if section.title == summary_section_title
            else self._build_gallery(section, None),
            "series": [(series.label, [run.name for run in series.runs]) for series in section.series],
        }


@without_mathtext
def write_report(
    directories: Sequence[str],
    out: Path,
    title: str = "Scores under degradation",
    missing: Sequence[str] = (),
    labels: Sequence[str] | None = None,
    pictures: bool = True,
    prints_tables: bool = True,
) -> None:
    """Write report.html, plots/ and tables/ to `out`.

    Args:
        directories: Directories that contain a sweep, or their parents.
        out: The output directory.
        title: The page's heading.
        missing: The names of failed runs, which the page lists as omitted.
        labels: A label for each run, in order.
        pictures: Whether to embed test images.
        prints_tables: Whether to print the main tables too.
    """
    runs = read_runs(directories, labels)
    cohorts = list(map(sort_cohort, build_cohorts(runs)))
    output_directory = OutputDirectory(out, [path for run in runs for path in run.data_directories])
    output_directory.check_replaceable(REPORT_PAGE_FILE, REPORT_INDEX_FILE)
    builder = _ContextBuilder(pictures, prints_tables)
    cohort_contexts = [
        builder.build_cohort(cohort, f"data{number}-" if len(cohorts) > 1 else "")
        for number, cohort in enumerate(cohorts, 1)
    ]
    page = render_template(
        "page.html",
        title=replace_unprintable(title),
        cohorts=cohort_contexts,
        missing=list(map(replace_unprintable, missing)),
    )
    builder.files.write(output_directory, page)
    print(f"\nSaved {output_directory / REPORT_PAGE_FILE}, with plots/ and tables/ beside it")
