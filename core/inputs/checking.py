"""How a table would be read, with everything that is wrong with it at once."""

import dataclasses
import datetime
import logging
from dataclasses import dataclass, field

import numpy as np

from securesplit.core.errors import InputError
from securesplit.core.inputs.tabular import TableEncoder, holds_codes, texts_in
from securesplit.core.inputs.text import read_texts
from securesplit.core.tables.columns import Columns, Spelling, UnreadableColumn
from securesplit.core.tables.numbers import TIME
from securesplit.core.tables.table import Table, listing
from securesplit.core.tasks.labels import find_classes
from securesplit.core.tasks.targets import numbers, plain_task

log = logging.getLogger(__name__)

_EXAMPLES = 3


@dataclass(frozen=True)
class Reading:
    column: str
    read_as: str
    empty: int | None = None
    values: str = ""


@dataclass
class Checked:
    readings: list[Reading] = field(default_factory=list)
    """In the file's order."""
    problems: list[str] = field(default_factory=list)
    summary: str = ""
    codes: list[str] = field(default_factory=list)
    """Columns of numbers that job format 2 takes as categories."""


def check_table(table: Table, label: str | None, images: str | None = None) -> Checked:
    """Training fits on the training rows alone, and this on all of them."""
    checked, reader = Checked(), Columns(table, table.options.missing)
    found = {name: Reading(name, "left out by you") for name in table.header if name}
    for name in table.set_aside:
        found[name] = Reading(name, "left out" if name in table.flattened(name) else "flattened")
    for name in table.id_columns:
        found[name] = Reading(name, "id", 0, listing(table.ids, _EXAMPLES))
    if images:
        found |= _images(table, images, checked)
        checked.readings = [*found.values()]
        return checked
    label = label and table.find(label, "Set --label to the column to predict")
    if label:
        found[label] = _label(table, label, checked.problems)
    texts = [name for name in texts_in(table) if name != label]
    kinds = reader.kinds([name for name in table.columns if name not in (label, *texts)])
    spellings = None
    while spellings is None:
        try:
            spellings = reader.spellings(kinds)
        except UnreadableColumn as error:
            checked.problems.append(str(error))
            found[error.column] = Reading(error.column, f"{kinds.pop(error.column)}, unreadable")
    used: list[str] = []
    try:
        rows = np.arange(len(table.ids))
        encoder = TableEncoder.fit(table, rows, [*kinds, *texts] if table.columns else None)
        used, checked.summary = encoder.names, encoder.summary() if kinds or texts else ""
    except InputError as error:
        # There is nothing to learn from, which a label file does not need.
        if not (label or checked.problems):
            checked.problems.append(str(error))
    for name, kind in kinds.items():
        reading = _feature(reader, name, kind, spellings.get(name))
        found[name] = reading if name in used else dataclasses.replace(reading, read_as="left out")
        if kind == "number" and holds_codes(reader, name, spellings.get(name)):
            codes = _feature(reader, name, "category", None)
            found[name] = dataclasses.replace(codes, read_as="category (codes)")
            checked.codes.append(name)
    for name in texts:
        sizes = np.fromiter(map(len, read_texts(table, name)), np.int64)
        usual = f"usually {np.median(sizes[sizes > 0]):,.0f} characters" if sizes.any() else ""
        read_as = "text" if name in used else "left out"
        found[name] = Reading(name, read_as, int((sizes == 0).sum()), usual)
    checked.readings = [*found.values()]
    return checked


def _images(table: Table, name: str, checked: Checked) -> dict[str, Reading]:
    """Every image is read, as in training."""
    from securesplit.core.inputs.image_column import FIX, ImageColumn

    column, size = table.find(name, FIX), table.options.image_size
    reading = Reading(column, "images", 0, f"resized to {size} by {size} pixels")
    try:
        ImageColumn(table, column)
    except InputError as error:
        checked.problems.append(str(error))
        reading = Reading(column, "images, unreadable")
    return {other: Reading(other, "left out") for other in table.columns} | {column: reading}


def _label(table: Table, column: str, problems: list[str]) -> Reading:
    try:
        if (task := plain_task(table, column)) == "regression":
            amounts = numbers(table, column)
            ends = f"{np.nanmin(amounts):.10g} to {np.nanmax(amounts):.10g}"
            return Reading(column, "label, amounts", int(np.isnan(amounts).sum()), ends)
        if task is None:
            log.warning(
                "%s: %r could be classes or amounts. Set labels.task in the job.",
                table.path,
                column,
            )
        found = find_classes(table, column, "--label", least=1)
    except InputError as error:
        problems.append(str(error))
        return Reading(column, "label, unusable")
    if len(found.classes) == 1:
        log.warning("%s: %r has a single class, and training needs two.", table.path, column)
    counts = np.bincount(found.targets + 1, minlength=len(found.classes) + 1)
    return Reading(
        column, "label", int(counts[0]), _commonest(list(found.classes), counts[1:].tolist())
    )


def _feature(reader: Columns, name: str, kind: str, spelling: str | None) -> Reading:
    if kind == "category":
        categories, codes = reader.categories(name)
        counts = dict(zip(categories, np.bincount(codes).tolist(), strict=True))
        empty = counts.pop("", 0)
        return Reading(name, kind, empty, _commonest([*counts], [*counts.values()]))
    values = reader.quantities(name, kind, spelling)
    present = values[~np.isnan(values)]
    ends = [present.min(), present.max()] if len(present) else []
    shown = [
        f"{end:.10g}" if kind == "number" else str(np.datetime64(int(end // 86_400), "D"))
        for end in ends
    ]
    way, unit = Spelling.parse(spelling)
    how = {None: "", "point": "", "comma": ", decimal comma"}.get(way, f", {way}")
    if unit == TIME:
        how, shown = (
            ", a time",
            [str(datetime.timedelta(seconds=round(end))) for end in np.clip(ends, -1e13, 1e13)],
        )
    elif unit and kind == "number":
        how += f", in {unit}"
    return Reading(name, kind + how, len(values) - len(present), " to ".join(shown))


def _commonest(names: list[str], counts: list[int]) -> str:
    return listing(
        [names[index] for index in np.argsort(np.negative(counts), stable=True)], _EXAMPLES
    )
