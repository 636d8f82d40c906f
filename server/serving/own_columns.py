"""The label holder's own columns at prediction time."""

import math
from collections.abc import Mapping, Sequence
from decimal import Decimal
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from securesplit.core.config.sides import LabelsConfig
from securesplit.core.config.table import TableConfig, id_names
from securesplit.core.inputs.features import TableFeatures
from securesplit.core.inputs.profile import Profile
from securesplit.core.inputs.tabular import TableEncoder
from securesplit.core.reloading import Problems
from securesplit.core.storage import State
from securesplit.core.tables.table import open_table

Columns = Mapping[str, Sequence[str | float]]


class OwnColumns:
    """Looks rows up in the label file, unless the caller brings their values."""

    def __init__(self, preprocessing: State, labels: LabelsConfig) -> None:
        self._encoder = TableEncoder.from_state(preprocessing)
        self._labels = labels
        self.problems: Problems = {}
        self._row_of: dict[str, int] = {}
        self._inputs = np.empty((0, self._encoder.width), np.float32)

    @property
    def ids(self) -> list[str]:
        return list(self._row_of)

    def load(self, rows: Path | TableConfig) -> None:
        if not self._encoder.width:
            return
        table = open_table(self._labels.at(rows), "labels.id")
        state = self._encoder.state()
        self._inputs = TableFeatures(table).encode({"table": state})
        self.problems = Profile.implied(state).problems(table, state)
        self._row_of = {id_: row for row, id_ in enumerate(table.ids)}

    def inputs(
        self, ids: Sequence[str], given: Columns
    ) -> tuple[NDArray[np.float32], NDArray[np.bool_]]:
        """The model's inputs for these ids, and which of them are known."""
        inputs = np.zeros((len(ids), self._encoder.width), np.float32)
        if given or not self._encoder.width:
            everyone = np.ones(len(ids), np.bool_)
            return self._encode(given, len(ids)) if self._encoder.width else inputs, everyone
        rows = np.array([self._row_of.get(id_, -1) for id_ in ids])
        inputs[rows >= 0] = self._inputs[rows[rows >= 0]]
        return inputs, rows >= 0

    def _encode(self, given: Columns, count: int) -> NDArray[np.float32]:
        cells = {
            name: _spelt(values, self._encoder.reads_as_number(name))
            for name, values in given.items()
            if name not in ("", *id_names(self._labels.id))
        }
        return self._encoder.encode_given(cells, count, self._labels.read)


def _spelt(values: Sequence[str | float], as_number: bool) -> list[str]:
    """Numbers get no decimal mark, since the label file's may differ: 25.125 is 25125e-3."""

    def spelt(number: float) -> str:
        if float(number).is_integer() and abs(number) < 2**53:
            return str(int(number))
        if as_number and math.isfinite(number):
            sign, digits, exponent = Decimal(str(number)).as_tuple()
            return f"{'-' * sign}{''.join(map(str, digits))}e{exponent}"
        return "" if math.isnan(number) else str(number)

    return [value if isinstance(value, str) else spelt(value) for value in values]
