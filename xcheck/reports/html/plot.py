"""Axes and marks for inline SVG. Positions are shares of the plot, so a chart fits any width with legible text."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from xcheck.reports.words import number

_MOST_TICKS = 6
_FINEST, _LARGEST = 1e-300, 1e300  # ticks beyond these would leave the range of a float


class Tick(NamedTuple):
    at: float
    text: str


@dataclass(frozen=True)
class Axis:
    low: float
    high: float
    ticks: Sequence[float]
    is_log: bool = False
    words: Callable[[float], str] = number

    def at(self, value: float) -> float:
        """From 0 at `low` to 1 at `high`. What lies outside is held at the nearer end."""
        value = min(max(value, self.low), self.high)
        low, high, place = (math.log10(x) if self.is_log else x for x in (self.low, self.high, value))
        return (place - low) / (high - low)

    def marks(self) -> list[Tick]:
        return [Tick(self.at(value), self.words(value)) for value in self.ticks]


def linear_axis(values: Iterable[float], words: Callable[[float], str] = number, least_step: float = 0) -> Axis:
    """Round ticks that enclose the finite values."""
    finite = [min(max(value, -_LARGEST), _LARGEST) for value in values if math.isfinite(value)] or [0.0]
    low, high = min(finite), max(finite)
    span = high - low if high - low > max(1e-9 * abs(high), _FINEST) else abs(high) / 10 or 1.0
    rough = max(span / (_MOST_TICKS - 1), least_step, _FINEST)
    power = 10.0 ** math.floor(math.log10(rough))
    step = next(factor * power for factor in (1, 2, 5, 10) if factor * power >= rough * (1 - 1e-9))
    first = math.floor(low / step + 1e-9)
    last = max(math.ceil(high / step - 1e-9), first + 1)
    return Axis(first * step, last * step, [count * step for count in range(first, last + 1)], words=words)


def log_axis(values: Iterable[float], words: Callable[[float], str] = number, most_decades: int = 12) -> Axis:
    """Whole decades that enclose the positive values, or the largest of them."""
    powers = [math.log10(min(max(value, _FINEST), _LARGEST)) for value in values if 0 < value < math.inf] or [0.0]
    last = math.ceil(max(powers) - 1e-3)
    first = min(max(math.floor(min(powers) + 1e-9), last - most_decades), last - 1)
    step = math.ceil((last - first + 1) / _MOST_TICKS)
    return Axis(10.0**first, 10.0**last, [10.0**power for power in range(last, first - 1, -step)], True, words)


def fitting_axis(values: Sequence[float], words: Callable[[float], str] = number) -> Axis:
    """From zero, unless the values span so much that only a logarithmic axis tells them apart."""
    positive = [value for value in values if 0 < value < math.inf]
    is_wide = bool(positive) and max(positive) > 50 * min(positive)
    return log_axis(positive, words) if is_wide else linear_axis([0, *values], words)


class Rect(NamedTuple):
    left: float
    right: float
    top: float  # it stands on the x axis
    style: str
    title: str = ""


class Line(NamedTuple):
    x1: float
    y1: float
    x2: float
    y2: float
    style: str


class Mark(NamedTuple):
    x: float
    y: float
    style: str
    shape: str
    title: str
    address: str | None = None


class Label(NamedTuple):
    """Beside its place, on the side that has more room."""

    x: float
    y: float
    text: str
    style: str = ""


@dataclass(frozen=True)
class Plot:
    """Marks are placed from 0 to 1, with y upwards, and are drawn in their order."""

    x_title: str
    x_ticks: Sequence[Tick]
    y_title: str
    y_ticks: Sequence[Tick]
    marks: list[Rect | Line | Mark | Label] = field(default_factory=list)

    @property
    def has_links(self) -> bool:
        return any(isinstance(mark, Mark) and mark.address for mark in self.marks)

    def add_rule(self, x: float, text: str) -> None:
        self.marks.extend([Line(x, 0, x, 1.08, "rule"), Label(x, 1.05, text, "strong")])
