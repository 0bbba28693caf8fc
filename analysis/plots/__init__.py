"""Figures. They use no global matplotlib state, and tell series apart by shape as well as by colour."""

import textwrap
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from trainsdc.analysis.records import StoreError

FORMATS = (".png", ".pdf", ".svg")
INK, BLUE, ORANGE, BAND = "#222222", "#14508c", "#e08214", "#dddddd"


def new_figure(width: float, height: float) -> Figure:
    return Figure(figsize=(width, height), layout="constrained")


def plain(text: object, width: int = 110) -> str:
    """A user's text, kept from being read as mathematics."""
    return textwrap.fill(str(text), width).replace("$", r"\$")


def tidy(axes: Axes) -> None:
    axes.spines[["top", "right"]].set_visible(False)
    axes.tick_params(labelsize=9)


def check_picture_name(path: Path) -> None:
    if path.suffix.lower() not in FORMATS:
        raise StoreError(f"{path} is not a picture's name. End it with one of: {', '.join(FORMATS)}.")


def save_figure(figure: Figure, path: Path) -> None:
    check_picture_name(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=150)
