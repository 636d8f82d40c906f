"""A backtest: performance and stability over time, and whose scores no longer hold."""

import datetime
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from securesplit.core.config.read_options import ReadOptions
from securesplit.core.errors import InputError
from securesplit.core.tasks.metrics import amount_quality, quality
from securesplit.server.backtest import reading
from securesplit.server.backtest.blame import LEAST_OUTCOMES, examine
from securesplit.server.backtest.decided import Decided
from securesplit.server.backtest.stability import stability
from securesplit.server.model import ServerModel
from securesplit.server.monitoring.effects import positive_class
from securesplit.server.training.manifest import RunManifest

_MOST_PERIODS = 36
# Each names the period that an hour, such as 2026-03-01T14, lies in.
_UNITS: tuple[Callable[[str], str], ...] = (
    lambda hour: f"{hour[:10]} {hour[11:]}:00",
    lambda hour: hour[:10],
    lambda hour: f"{datetime.date.fromisoformat(hour[:10]):%G-W%V}",
    lambda hour: hour[:7],
)


def findings(
    run: Path,
    files: Sequence[Path],
    outcomes: Path,
    id_column: str,
    column: str,
    read: ReadOptions,
    top: str | None = None,
) -> dict[str, Any]:
    """For the decisions in `files`, or without any, for those in the log."""
    if (manifest := RunManifest[Any].find(run)) and manifest.job["mode"] != "vertical":
        raise InputError(f"{run} is not a vertical run, and only those have partners' scores.")
    model = ServerModel.load(run, top=top)
    rows = reading.decisions(run, model, files)
    rows = reading.with_outcomes(rows, model, outcomes, id_column, column, read)
    held_out, trained = reading.held_out(run, model)
    # An id has one outcome, which judges the last answer that was given for it.
    judged = rows.with_outcomes().latest()
    found = examine(judged, held_out, trained, model.design.spread, model.parties)
    blamed = [party for party, one in found.items() if one.z > one.limit]
    blamed.sort(key=lambda party: -found[party].z)
    # With many classes a lie changes which classes the others' contributions are about.
    blamed = blamed[:1] if len(model.classes) > 2 else blamed
    periods = [
        {"period": name, **_figures(model, some.latest(), held_out)}
        for name, some in _periods(rows, bool(files))
    ]
    return {
        "run_id": model.run_id,
        "classes": model.classes,
        "positive": model.classes[positive_class(model)] if len(model.classes) == 2 else None,
        **_figures(model, rows.latest(), held_out),
        "held_out": _performance(held_out),
        "blamed": [{"party": party, "evidence": found[party].sentence} for party in blamed],
        "tests": {party: {"z": one.z, "limit": one.limit} for party, one in found.items()},
        "periods": periods,
        "warnings": _warnings(model, judged, [p for p in model.parties if p not in found]),
    }


def _periods(rows: Decided, by_file: bool) -> Iterator[tuple[str, Decided]]:
    keys = list(rows.times if by_file else (time[:13] for time in rows.times))
    names = {key: key for key in keys}
    for unit in () if by_file else _UNITS:
        names = {key: unit(key) for key in names}
        if len(set(names.values())) <= _MOST_PERIODS:
            break
    places = {name: place for place, name in enumerate(dict.fromkeys(names.values()))}
    codes = np.array([places[names[key]] for key in keys])
    return ((name, rows.take(codes == place)) for name, place in places.items())


def _figures(model: ServerModel, rows: Decided, held_out: Decided) -> dict[str, Any]:
    shifts = {
        party: stability(rows.parts[:, index], held_out.parts[:, index])
        for index, party in enumerate(model.parties)
    }
    if len(model.classes) > 2:
        result = stability(rows.answers, held_out.answers, len(model.classes))
    else:
        result = stability(rows.results, held_out.results)
    return {
        "decisions": len(rows),
        "statuses": dict(Counter(rows.statuses)),
        **_performance(rows.with_outcomes()),
        "psi": {"result": result[0], "parties": {party: one[0] for party, one in shifts.items()}},
        "drifting": [party for party, one in shifts.items() if one[1]],
    }


def _performance(rows: Decided) -> dict[str, Any]:
    if not len(rows):
        return {"outcomes": 0}
    answers, outcomes = torch.from_numpy(rows.answers), torch.from_numpy(rows.outcomes)
    if rows.chances is None:
        figures, observed = amount_quality(answers, outcomes), rows.outcomes
    else:
        figures = quality(torch.from_numpy(rows.chances), outcomes.long(), answers.long())
        observed = 1.0 * (rows.outcomes == rows.targets)
    means = {"expected": float(rows.results.mean()), "observed": float(observed.mean())}
    return {"outcomes": len(rows), **figures, **means}


def _warnings(model: ServerModel, judged: Decided, untested: list[str]) -> list[str]:
    if not (untested := [party for party in untested if party not in model.absent]):
        return []
    if len(judged) < LEAST_OUTCOMES:
        return [f"No party was tested, since that takes {LEAST_OUTCOMES} outcomes."]
    if np.isnan(judged.parts).all():
        return [
            "No party was tested, since the decisions do not say what each one added. For a "
            "network, only the decision log does."
        ]
    return [
        f"Not tested, since their contributions are too few or all the same: {', '.join(untested)}."
    ]
