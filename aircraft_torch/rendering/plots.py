"""Axes, colours and labels that all Matplotlib figures share."""

from typing import Any

from aircraft_torch.errors import needs_extra
from aircraft_torch.rendering.table import printable

with needs_extra("plot"):
    from matplotlib.figure import Figure

SIZE = (5.4, 3.5)  # inches; the text is still legible on a phone
BLUE = "#2166ac"
ORANGE = "#d6721c"
GREY = "#9aa3ad"
GREEN = "#3a8f5c"


def axes_or_new(ax: Any, size: tuple[float, float] = SIZE) -> Any:
    """The given axes, or those of a new pyplot figure, which a notebook shows."""
    if ax is not None:
        return ax
    from matplotlib import pyplot

    return pyplot.subplots(figsize=size, layout="constrained")[1]


def detached_axes(size: tuple[float, float] = SIZE) -> Any:
    """Axes that pyplot does not know of, so they need no screen and no closing."""
    return Figure(figsize=size, layout="constrained").subplots()


def literal(name: str) -> str:
    """A name that is neither read as TeX nor long enough to crowd out the plot."""
    name = printable(name)
    return (name if len(name) <= 28 else f"{name[:27]}…").replace("$", r"\$")


def finish(ax: Any, x_label: str, y_label: str, grid: str = "y") -> tuple[Any, Any]:
    """Label the axes and draw a light grid. Returns the figure and the axes."""
    ax.set(xlabel=x_label, ylabel=y_label, axisbelow=True)
    ax.spines[["top", "right"]].set_visible(False)
    ax.grid(axis=grid, color="#e3e6ea")
    return ax.figure, ax
