"""A party's side of blind serving: every row's scores, each sealed under its id."""

import threading

import numpy as np

from securesplit.client.vertical.scores import ScoreModel
from securesplit.core import limits
from securesplit.core.crypto.matching import PartyKey, derive
from securesplit.core.crypto.records import seal_records
from securesplit.core.errors import Diverged, ProtocolError
from securesplit.core.progress import report_progress
from securesplit.core.scores.objective import Ints
from securesplit.proto import messages as m


class OwnRecords:
    """Those of one reading of the file. Every replica gets the same."""

    def __init__(self, ids: list[str], order: Ints, model: ScoreModel, reasons: bool) -> None:
        """`order` has the file's rows in the catalog's secret order."""
        self._ids, self._order, self._model, self._reasons = ids, order, model, reasons
        # Not the catalog's, whose answers are no queries and so must open no record.
        self.key = PartyKey()
        self._pieces: dict[int, m.Records] = {}
        self._lock = threading.Lock()

    def piece(self, offset: int) -> m.Records:
        if offset % limits.IDS_A_MESSAGE or offset >= len(self._order):
            raise ProtocolError("asked for records that are not in the catalog")
        rows = self._order[offset : offset + limits.IDS_A_MESSAGE]
        with self._lock:
            if offset not in self._pieces:
                self._pieces[offset] = self._seal(rows)
                report_progress("Sealing records", offset + len(rows), len(self._order))
            return self._pieces[offset]

    def _seal(self, rows: Ints) -> m.Records:
        contents = np.zeros(len(rows), m.record_type(self._model.design.embedding))
        contents["scores"] = self._model.sender.serve(rows)
        if not m.is_tame(contents["scores"]):
            raise Diverged("A score has overflowed. Check the file for extreme values.")
        names: tuple[str, ...] = ()
        if self._reasons:
            reasons = self._model.reasons(rows)
            contents["codes"], names = reasons.codes, reasons.names
        outputs = self.key.outputs([self._ids[row] for row in rows.tolist()])
        sealed = seal_records(outputs, contents.view(np.uint8).reshape(len(rows), -1))
        return m.Records(len(self._order), np.hstack([derive("tag", outputs), sealed]), names)
