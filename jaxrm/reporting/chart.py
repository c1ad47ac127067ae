"""This module lays series out in a chart's own coordinates. The page's template draws them."""

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

LEFT, RIGHT, TOP, BOTTOM = 56, 388, 10, 206
"""The edges of the plot, in a picture of 400 by 244."""
_TICKS = 5

Style = Literal["line", "marked", "faint", "dashed", "dotted", "dots"]
Colour = int | Literal["good", "bad"] | None
"""The number of a run, an outcome, or None for a guide."""


class Series(NamedTuple):
    """This is one curve or set of points, in the data's coordinates."""

    colour: Colour
    style: Style
    x: ArrayLike
    y: ArrayLike


class Mark(NamedTuple):
    """This is a series in the picture's coordinates."""

    colour: Colour
    style: Style
    points: list[tuple[float, float]]


class Chart(NamedTuple):
    """This is all that the template needs to draw one chart."""

    title: str
    x_label: str
    caption: str
    marks: list[Mark]
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]


class _Axis:
    """An axis spans all the values, and starts and ends at round numbers."""

    def __init__(self, values: np.ndarray, start: float, stop: float) -> None:
        low, high = float(values.min()), float(values.max())
        if high - low <= 1e-9 * abs(high):
            low, high = low - (abs(low) / 10 or 1), high + (abs(high) / 10 or 1)
        rough = (high - low) / _TICKS
        power = 10.0 ** math.floor(math.log10(rough))
        step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough)
        if rough < 1 and not (values % 1).any() and high - low > 1:
            step = 1
        first, last = math.floor(round(low / step, 6)), math.ceil(round(high / step, 6))
        self._values = np.arange(first, last + 1) * step
        self._span = (start, stop)

    def place(self, values: np.ndarray) -> list[float]:
        return np.interp(values, self._values[[0, -1]], self._span).round(1).tolist()

    def ticks(self) -> list[tuple[float, str]]:
        return list(zip(self.place(self._values), map("{:.6g}".format, self._values), strict=True))


def chart(title: str, x_label: str, series: Sequence[Series], caption: str = "") -> Chart | None:
    """Lay out a chart of the finite points, or return None if no run has any."""
    points = [np.array([each.x, each.y], np.float64) for each in series]
    points = [xy[:, np.isfinite(xy).all(0)] for xy in points]
    drawn = [(each, xy) for each, xy in zip(series, points, strict=True) if xy.size]
    if all(each.colour is None for each, _ in drawn):
        return None
    xs, ys = np.concatenate(points, axis=1)
    x_axis, y_axis = _Axis(xs, LEFT, RIGHT), _Axis(ys, BOTTOM, TOP)
    marks = [
        Mark(each.colour, each.style, list(zip(x_axis.place(x), y_axis.place(y), strict=True)))
        for each, (x, y) in drawn
    ]
    return Chart(title, x_label, caption, marks, x_axis.ticks(), y_axis.ticks())
