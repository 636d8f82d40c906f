"""The test rows' answers and labels, read back from a run's folder."""

import csv
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from securesplit.core.errors import InputError
from securesplit.core.ids.rules import normalized
from securesplit.core.predictions import as_given, inert
from securesplit.core.storage.run_folder import RunFolder
from securesplit.core.tasks.marked import Marked, MarkedAmounts, MarkedClasses
from securesplit.server.records.rows import read_rows


def read_marked(
    run: Path, classes: list[str], named: str | None, id_rules: Sequence[str] = ()
) -> Marked | None:
    """None where the labels are with the clients, or the personal data has been removed.

    With two classes and none `named` as the positive one, that is the rarer.
    """
    path = RunFolder(run).predictions
    if not (path.exists() and RunFolder(run).rows.exists()):
        return None
    rows = read_rows(run)
    first = rows.splits.index("test")
    labels, number = rows.labels[first:], {inert(name): n for n, name in enumerate(classes)}
    positive = None
    if len(classes) == 2:
        positive = classes.index(named) if named else int(np.bincount(labels, None, 2).argmin())
    column = 1 if not classes else 2 if positive is None else 3 + positive
    answers, values = np.empty(len(labels), np.int64), np.empty(len(labels))
    try:
        with path.open(newline="", encoding="utf-8") as file:
            lines = csv.reader(file)
            next(lines, None)
            for row, (id_, line) in enumerate(zip(rows.ids[first:], lines, strict=True)):
                # `forget` empties an id, in one file after the other.
                if line[0] and id_ and not _is_spelling(line[0], id_, id_rules):
                    raise ValueError("other rows")
                answers[row], values[row] = number[line[1]] if classes else 0, float(line[column])
    except (OSError, LookupError, ValueError, csv.Error) as error:
        raise InputError(
            f"{path} is not as the run wrote it. Restore it, or move it away to get a report "
            "without the curves."
        ) from error
    weights = np.ones(len(labels)) if rows.weights is None else rows.weights[first:]
    if rows.amounts is not None:
        return MarkedAmounts(rows.amounts[first:], values, weights)
    return MarkedClasses(labels, answers, weights, tuple(classes), positive, values)


def _is_spelling(cell: str, id_: str, rules: Sequence[str]) -> bool:
    return cell == inert(id_) or id_ in normalized([cell, as_given(cell)], rules)
