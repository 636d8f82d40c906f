"""Holds a training server to the rows that it has matched."""

from typing import Annotated, Any

import numpy as np
from pydantic import BaseModel, BeforeValidator

from securesplit.client.consent import ConsentError
from securesplit.core.scores.objective import Ints

# Older files hold rows as a tensor.
StoredRows = Annotated[
    np.ndarray[Any, Any],
    BeforeValidator(lambda rows: rows.numpy() if hasattr(rows, "numpy") else rows),
]


class Matches(BaseModel, arbitrary_types_allowed=True):
    """With neither field, any row may be asked for, as when ids are plain."""

    rows: StoredRows | None = None
    """Those of the file whose ids the server has proved that it matched."""
    tested: int | None = None
    """A server of the first release gives no proof, but has no more rows than it tested ids."""


class AskedRows:
    def __init__(self, matched: Matches, total: int) -> None:
        self._marked = np.zeros(total, np.bool_)
        self._left = matched.tested if matched.rows is None else 0
        """How many rows it may name beyond the marked ones."""
        if matched.rows is not None:
            self._marked[matched.rows] = True

    def admit(self, rows: Ints) -> None:
        if self._left is None or not len(new := np.unique(rows[~self._marked[rows]])):
            return
        if len(new) > self._left:
            raise ConsentError(
                "The server asks for rows whose ids it has not matched. Tell its operator."
            )
        self._marked[new], self._left = True, self._left - len(new)
