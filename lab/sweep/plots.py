"""One picture for each figure of a sweep, with the mean and one standard deviation."""

import io
import math
import re
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from securesplit.core.files import write_atomically
from securesplit.lab.sweep.figures import TITLES
from securesplit.lab.sweep.tables import Row

_MOST_PANELS = 24
_NUMBER = re.compile(r"-?\d*\.?\d+(e-?\d+)?")


def write_plots(folder: Path, rows: list[Row], keys: Sequence[str]) -> None:
    """The grid's last axis gives the colours, the one before it runs across, and the others make
    panels. A grid of one axis runs across."""
    axes = [axis for axis in rows[0].labels if len({row.labels[axis] for row in rows}) > 1]
    *outer, across, colour = [*axes, "", ""][: max(2, len(axes))]
    panels: dict[str, list[Row]] = {}
    for row in rows:
        panels.setdefault(", ".join(row.labels[axis] for axis in outer), []).append(row)
    shown = list(panels.items())[:_MOST_PANELS]
    # Labels are users' text: no formulas, and a letter that the font lacks is no error.
    with (
        matplotlib.rc_context({"text.parse_math": False}),
        warnings.catch_warnings(action="ignore"),
    ):
        for key in keys:
            picture = Figure((10, 3.2 * len(shown)), layout="constrained")
            for number, (title, some) in enumerate(shown, 1):
                panel = picture.add_subplot(len(shown), 1, number, title=title, xlabel=across)
                panel.set_ylabel(TITLES.get(key, key))
                _draw(panel, some, key, across, colour)
            image = io.BytesIO()
            picture.savefig(image, format="png")
            write_atomically(
                folder / f"{re.sub(r'[^A-Za-z0-9_-]', '-', key)}.png", image.getvalue()
            )


def _draw(panel: Axes, rows: list[Row], key: str, across: str, colour: str) -> None:
    ticks, series = ([*dict.fromkeys(r.labels.get(a, "") for r in rows)] for a in (across, colour))
    spreads = {(r.labels.get(across, ""), r.labels.get(colour, "")): r.spread(key) for r in rows}
    places, width = np.arange(len(ticks)), 0.8 / len(series)
    handles: list[Any] = []
    for index, name in enumerate(series):
        found = [spreads[tick, name] or (math.nan, None) for tick in ticks]
        means, errors = [mean for mean, _ in found], [error or 0 for _, error in found]
        if all(map(_NUMBER.fullmatch, ticks)):
            handles.append(panel.errorbar(places, means, errors, marker="o", capsize=3))
        else:
            offset = (index + 0.5) * width - 0.4
            handles.append(panel.bar(places + offset, means, width, yerr=errors))
    panel.set_xticks(places, ticks, rotation=20 if sum(map(len, ticks)) > 80 else 0)
    panel.set_ylim(bottom=min(0, panel.get_ylim()[0]))
    panel.grid(axis="y", alpha=0.3)
    if colour:
        panel.legend(handles, series, title=colour, loc="upper left", bbox_to_anchor=(1, 1))
