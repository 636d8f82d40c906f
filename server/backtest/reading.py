"""Reading decisions and their outcomes."""

import csv
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from securesplit.core.config.read_options import ReadOptions
from securesplit.core.config.table import TableConfig
from securesplit.core.errors import InputError
from securesplit.core.ids.rules import normalized
from securesplit.core.predictions import as_given
from securesplit.core.tables.categories import match_categories
from securesplit.core.tables.columns import Columns
from securesplit.core.tables.table import Table, listing, open_table
from securesplit.core.tasks.targets import numbers
from securesplit.server.backtest.decided import Decided, Floats
from securesplit.server.model import ServerModel
from securesplit.server.records.decisions import read_decisions
from securesplit.server.records.rows import load_test_batch, read_rows

_MOST_HELD_OUT = 50_000


def held_out(run: Path, model: ServerModel) -> tuple[Decided, int]:
    """The test rows with their labels as outcomes, and how many rows the model is calibrated on.
    A network counts none, since it may well be overconfident."""
    batch, rows = load_test_batch(run), read_rows(run)
    known = rows.labels if rows.amounts is None else rows.amounts
    some = slice(None, None, math.ceil(len(batch) / _MOST_HELD_OUT))
    decided = Decided.answered(model, batch.take(some), known[-len(batch) :][some].astype(float))
    return decided, model.design.train_rows if model.job.scores else 0


def decisions(run: Path, model: ServerModel, files: Sequence[Path]) -> Decided:
    """Those in the files, or without any, those in the log."""
    if files:
        found = Decided.of(model, (entry for path in files for entry in _entries(path, model)))
    else:
        try:
            found = Decided.of(model, read_decisions(run, model.run_id))
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise InputError(f"The decision log in {run} is damaged ({error!r}).") from error
    if not len(found):
        raise InputError(
            f"{listing([*map(str, files)])} hold no answer. Check --decisions."
            if files
            else f"{run} has no logged decision. Serve with serving.log set to true, or give the "
            "files that `predict` wrote with --decisions."
        )
    return found


def _entries(path: Path, model: ServerModel) -> Iterator[dict[str, Any]]:
    """Read as `predict` wrote it: unlike a table of data, it may hold an id twice."""
    wanted = ["id", "prediction", "status", *(f"p_{name}" for name in model.classes)]
    fix = "Give a file as `predict` wrote it for this model."
    try:
        with path.open(newline="", encoding="utf-8-sig") as file:
            reader = csv.DictReader(file, restval="")
            header = reader.fieldnames or ()
            if any(name.startswith("contribution_") for name in header):
                wanted += [f"contribution_{party}" for party in model.parties]
            if lacking := [name for name in wanted if name not in header]:
                raise InputError(f"{path} has no column {listing(lacking)}. {fix}")
            for row in reader:
                try:
                    yield {"time": str(path)} | _entry(row, model)
                except ValueError as error:
                    raise InputError(f"{path}, line {reader.line_num}: {error}. {fix}") from error
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check --decisions.") from error
    except (UnicodeDecodeError, csv.Error) as error:
        raise InputError(f"{path} is not CSV in UTF-8. {fix}") from error


def _entry(row: dict[str, str], model: ServerModel) -> dict[str, Any]:
    def number(name: str, low: float = -1e300, high: float = 1e300) -> float:
        try:
            if low <= (value := float(row[name])) <= high:
                return value
        except ValueError:
            pass
        raise ValueError(f"{name!r} cannot be {row[name][:60]!r}")

    if row["status"] == "error":
        return {"status": "error"}
    answer = as_given(row["prediction"]) if model.classes else number("prediction")
    if model.classes and answer not in model.classes:
        raise ValueError(f"the model has no class {row['prediction'][:60]!r}")
    sides = {party: f"contribution_{party}" for party in model.parties}
    return {
        "id": normalized([as_given(row["id"])], model.job.id_rules)[0],
        "status": row["status"],
        "prediction": answer,
        "probabilities": {name: number(f"p_{name}", 0, 1) for name in model.classes},
        "contributions": {party: number(name) for party, name in sides.items() if name in row},
    }


def with_outcomes(
    rows: Decided, model: ServerModel, path: Path, id_column: str, name: str, read: ReadOptions
) -> Decided:
    rules = model.job.id_rules
    table = open_table(TableConfig(path=path, id=id_column, normalize=rules, read=read))
    column = table.find(name, "Set --column to the column of outcomes")
    values = _classes(table, column, model.classes) if model.classes else numbers(table, column)
    # The ids may have been copied from a file of predictions.
    ids = normalized([*map(as_given, table.spelt_ids())], rules)
    known = dict(zip(ids, values.tolist(), strict=True))
    outcomes = np.array([known.get(id_, np.nan) for id_ in rows.ids])
    if np.isnan(outcomes).all():
        raise InputError(
            f"No decision has an outcome in {path}. Its ids are like {listing(table.ids[:3])}, and "
            f"the decisions' like {listing(list(rows.ids[:3]))}. Check --id and --column."
        )
    return replace(rows, outcomes=outcomes)


def _classes(table: Table, column: str, classes: Sequence[str]) -> Floats:
    reader = Columns(table, table.options.missing)
    found, codes = reader.categories(column)
    keys = [reader.category(name) or name for name in classes]
    places = np.array(match_categories(found, keys))
    if wrong := [n for n, word in enumerate(found) if word and places[n] < 0]:
        raise InputError(
            f"{table.path}, {table.place(int(np.argmax(codes == wrong[0])))}: {column!r} has "
            f"{found[wrong[0]][:60]!r}, and the model's classes are {listing(classes)}. Use those, "
            "and leave the cell empty where there is no outcome yet."
        )
    return np.where(places < 0, np.nan, places)[codes]
