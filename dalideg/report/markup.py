"""The elements of a page, and their rendering as HTML, CSV, Markdown and LaTeX, with text escaped."""

import re
from dataclasses import dataclass
from typing import Any, NamedTuple

import jinja2
import pandas as pd

from dalideg import __version__
from dalideg.base.files import encode_dataframe_csv
from dalideg.evaluation.plots import replace_unprintable

_LATEX_ESCAPES = {
    **{sign: f"\\{sign}" for sign in "&%$#_{}"},
    **{sign: f"{{{sign}}}" for sign in "[]*`"},  # these would be read as part of the row's end or a ligature
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "±": r"$\pm$",
    "→": r"$\to$",
}


class Answer(NamedTuple):
    """One conclusion at the top of a page."""

    question: str
    text: str
    reason: str
    is_warning: bool = False

    def __str__(self) -> str:
        return f"{self.question}: {self.text}. {self.reason}"


def render_template(name: str, **context: Any) -> str:
    """Render the HTML template `name` of this package."""
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("dalideg", "report"),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.tests["best"] = lambda cell: isinstance(cell, Bold)
    return templates.get_template(name).render(version=__version__, **context)


class Bold(str):
    """A cell that is shown in bold."""


@dataclass(frozen=True)
class Table:
    name: str
    heading: str
    note: str
    header: list[str]
    rows: list[list[str]]
    numbers: pd.DataFrame  # the same values in full precision, one observation per row

    def to_markdown(self) -> str:
        def format_cell(text: str) -> str:
            escaped = re.sub(r"([\\`*_\[\]<>|&$~@]|(?<=www)\.|:(?=//))", r"\\\1", replace_unprintable(text))
            return f"**{escaped}**" if isinstance(text, Bold) else escaped

        lines = [
            list(map(format_cell, self.header)),
            ["---"] * len(self.header),
            *(map(format_cell, row) for row in self.rows),
        ]
        return "".join(f"| {' | '.join(line)} |\n" for line in lines)

    def to_latex(self) -> str:
        """Return a booktabs tabular."""

        def format_cell(text: str) -> str:
            escaped = replace_unprintable(text).translate(str.maketrans(_LATEX_ESCAPES))
            escaped = re.sub(r"(?<![^ (])-(?=\d)", "$-$", escaped)
            return f"\\textbf{{{escaped}}}" if isinstance(text, Bold) else escaped

        def format_row(label: str, *cells: str) -> str:
            return (
                " & ".join(
                    [
                        replace_unprintable(label).translate(str.maketrans(_LATEX_ESCAPES)),
                        *map(format_cell, cells),
                    ]
                )
                + r" \\"
            )

        heading = replace_unprintable(self.heading)
        comment = f"% {heading}. Needs the package booktabs."
        opening = f"\\begin{{tabular}}{{l{'c' * (len(self.header) - 1)}}}"
        rows = [format_row(*row) for row in self.rows]
        header = (
            " & ".join(
                replace_unprintable(text).translate(str.maketrans(_LATEX_ESCAPES)) for text in self.header
            )
            + r" \\"
        )
        return "\n".join(
            [comment, opening, r"\toprule", header, r"\midrule", *rows, r"\bottomrule", r"\end{tabular}", ""]
        )

    def encode_files(self) -> dict[str, bytes]:
        """Return the content of each format, by file suffix."""
        return {
            "csv": encode_dataframe_csv(self.numbers),
            "md": self.to_markdown().encode(),
            "tex": self.to_latex().encode(),
        }
