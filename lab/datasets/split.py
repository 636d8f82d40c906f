"""Dealing one table out to several parties, to try the product on data that one already has."""

import csv
import io
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from securesplit.core import limits
from securesplit.core.config.formats import NEWEST
from securesplit.core.config.read_options import ReadOptions
from securesplit.core.errors import InputError
from securesplit.core.files import require_unused, write_atomically
from securesplit.core.ids.keys import parts_of
from securesplit.core.tables.columns import SPELLING_OPTION, Columns, Spelling
from securesplit.core.tables.table import Table, read_table
from securesplit.core.tasks.labels import find_classes
from securesplit.core.tasks.targets import find_amounts, plain_task

log = logging.getLogger(__name__)

# The read options that hold for each part as they did for the whole.
_CARRIED = {"missing", "date_format", "last_year"}


def split_table(
    table: Path,
    id_column: str | None,
    label: str,
    parties: int,
    out: Path,
    options: ReadOptions = ReadOptions(),  # noqa: B008
) -> Path:
    """Write labels.csv, p0.csv, p1.csv, ... and job.yaml into `out`, and return the job's path."""
    require_unused(out)
    source = read_table(table, id_column, options)
    label = source.find(label, "Set --label to the column to predict")
    if not (task := plain_task(source, label)):
        log.warning(
            "%r could be classes or amounts. The job says classes; see its labels.task.", label
        )
    (find_amounts if task == "regression" else find_classes)(source, label, "--label")
    features = [name for name in source.columns if name != label]
    if not 1 <= parties <= min(len(features), limits.PARTIES):
        raise InputError(
            f"{table} has {len(features)} columns besides the id and the label, which cannot go to "
            f"{parties} parties. Each needs one; set --parties between 1 and the number of "
            f"columns, and to at most {limits.PARTIES}."
        )
    reader = Columns(source, options.missing)
    spellings = reader.spellings(kinds := reader.kinds(features))

    ids = [*source.id_columns] if len(source.id_columns) > 1 else source.id_columns[0]

    def deal(name: str, columns: list[str]) -> dict[str, Any]:
        write_atomically(out / f"{name}.csv", _csv_chunks(source, columns))
        # A part lacks the other columns that settled its spelling, so the job has to say it.
        read: dict[str, Any] = {}
        for kind, key in SPELLING_OPTION.items():
            alike = [column for column in columns if kinds.get(column) == kind]
            ways = {Spelling.parse(spellings[column]).way for column in alike} - {None}
            if len(ways) == 1 and ways != {"point"}:
                read[key] = ways.pop()
        for key in ("numbers", "dates", "categories"):
            given = [source.find(column, "") for column in getattr(options, key)]
            if listed := [column for column in given if column in columns]:
                read[key] = listed
        read |= options.model_dump(mode="json", include=_CARRIED, exclude_defaults=True)
        return {"path": f"{name}.csv", "id": ids} | ({"read": read} if read else {})

    groups = np.array_split(np.array(features, dtype=object), parties)
    job = {
        "format": NEWEST,
        "labels": deal("labels", [label]) | {"column": label, "task": task or "classification"},
        "parties": {f"p{n}": deal(f"p{n}", group.tolist()) for n, group in enumerate(groups)},
    }
    text = yaml.safe_dump(job, sort_keys=False, allow_unicode=True, default_flow_style=None)
    write_atomically(out / "job.yaml", text.encode())
    return out / "job.yaml"


def _csv_chunks(table: Table, columns: list[str]) -> Iterator[bytes]:
    cells = ", ".join(f"{table.sql_name(column)}::VARCHAR" for column in columns)
    ids = map(parts_of, table.ids) if len(table.id_columns) > 1 else zip(table.ids)
    batch = [(*table.id_columns, *columns)]
    with table.database.cursor() as rows:
        rows.execute(f"SELECT {cells} FROM cells")
        while batch:
            csv.writer(text := io.StringIO(), lineterminator="\n").writerows(batch)
            yield text.getvalue().encode()
            batch = [(*next(ids), *row) for row in rows.fetchmany(10_000)]
