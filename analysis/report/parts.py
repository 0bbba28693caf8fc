"""What a report is made of, and how each part is saved."""

import base64
import csv
import io
from dataclasses import dataclass, field
from pathlib import Path

import pandas as pd
from matplotlib.figure import Figure

from trainsdc.analysis.cells import inert_cell, latex_cell, plain_rows, shown
from trainsdc.analysis.plots import save_figure
from trainsdc.analysis.summaries import for_reading

MAX_ROWS = 400
MAX_FIGURES = 6


@dataclass(frozen=True)
class Picture:
    caption: str
    figure: Figure

    def as_url(self) -> str:
        image = io.BytesIO()
        self.figure.savefig(image, format="png", dpi=130)
        return f"data:image/png;base64,{base64.b64encode(image.getvalue()).decode()}"

    def export(self, stem: Path) -> None:
        for suffix in (".pdf", ".png"):
            save_figure(self.figure, stem.with_suffix(suffix))


@dataclass(frozen=True)
class Table:
    caption: str
    rows: pd.DataFrame
    folded: bool = False

    def as_text(self) -> tuple[list[str], list[list[str]]]:
        readable = for_reading(self.rows[:MAX_ROWS])
        return list(readable.columns), [[shown(value) for value in row.values()] for row in plain_rows(readable)]

    def export(self, stem: Path) -> None:
        """CSV at full precision, and LaTeX as it reads on the page."""
        with stem.with_suffix(".csv").open("w", encoding="utf-8", newline="") as file:
            lines = [self.rows.columns, *(row.values() for row in plain_rows(self.rows))]
            csv.writer(file).writerows([inert_cell(value) for value in line] for line in lines)
        readable = for_reading(self.rows)
        lines = [readable.columns, *(row.values() for row in plain_rows(readable))]
        head, *body = (" & ".join(latex_cell(value) for value in line) + r" \\" for line in lines)
        frame = [rf"\begin{{tabular}}{{{'l' * readable.shape[1]}}}", r"\hline", head, r"\hline", *body, r"\hline"]
        stem.with_suffix(".tex").write_text("\n".join([*frame, r"\end{tabular}", ""]), encoding="utf-8")


@dataclass(frozen=True)
class Section:
    """With no parts, the section says which command would fill it."""

    title: str
    intro: str
    command: str = ""
    parts: list[Picture | Table] = field(default_factory=list)
