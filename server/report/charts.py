"""Where a line chart's points and ticks lie. Drawn as SVG by the page, a chart takes microseconds,
which lets every checkpoint have a report."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

Points = Sequence[tuple[float, float]]

LEFT, RIGHT, TOP, BOTTOM = 46, 344, 10, 180
_TICKS = 5


@dataclass(frozen=True)
class Chart:
    lines: dict[str, list[tuple[float, float]]]
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    x_title: str


@dataclass(frozen=True)
class _Axis:
    ticks: list[float]
    start: int
    end: int

    def place(self, value: float) -> float:
        share = (value - self.ticks[0]) / (self.ticks[-1] - self.ticks[0])
        return round(self.start + share * (self.end - self.start), 1)

    def labels(self, percent: bool) -> list[tuple[float, str]]:
        return [(self.place(t), f"{100 * t:.4g}%" if percent else f"{t:.5g}") for t in self.ticks]


def by_epoch(series: Mapping[str, Points], percent: bool, from_zero: bool = False) -> Chart | None:
    if not (points := [point for line in series.values() for point in line]):
        return None
    xs, ys = zip(*points, strict=True)
    across = _Axis(_ticks(0, max(xs), 1), LEFT, RIGHT)
    up = _Axis(_ticks(0 if from_zero else min(ys), max(ys), 0.001), BOTTOM, TOP)
    return Chart(_lines(series, across, up), across.labels(False), up.labels(percent), "Epoch")


def of_shares(series: Mapping[str, Points], x_title: str) -> Chart:
    ticks = _ticks(0, 1, 0)
    across, up = _Axis(ticks, LEFT, RIGHT), _Axis(ticks, BOTTOM, TOP)
    return Chart(_lines(series, across, up), across.labels(True), up.labels(True), x_title)


def _lines(
    series: Mapping[str, Points], across: _Axis, up: _Axis
) -> dict[str, list[tuple[float, float]]]:
    return {name: [(across.place(x), up.place(y)) for x, y in one] for name, one in series.items()}


def _ticks(low: float, high: float, least_step: float) -> list[float]:
    """Round values that span the range."""
    rough = max((high - low) / _TICKS, least_step)
    unit = 10.0 ** math.floor(math.log10(rough))
    step = next(unit * size for size in (1, 2, 5, 10) if unit * size >= rough)
    first = math.floor(low / step)
    return [step * n for n in range(first, max(math.ceil(high / step), first + 1) + 1)]
