"""The cut-offs of a party that trains on events. Each id gets one for the whole of a run, since
answers as of two times would show what happened in between."""

import hashlib
import logging
from pathlib import Path

import numpy as np

from securesplit.client.consent import ConsentError
from securesplit.client.settings import PartySettings
from securesplit.client.vertical.catalog import OwnCatalog
from securesplit.client.vertical.matched import AskedRows, StoredRows
from securesplit.core.errors import ProtocolError
from securesplit.core.inputs.features import EventFeatures
from securesplit.core.scores.objective import Ints
from securesplit.core.storage.manifests import Manifest
from securesplit.core.tables.events.reduction import Events
from securesplit.core.tables.events.times import DAY, Seconds, shown
from securesplit.proto import messages as m

log = logging.getLogger(__name__)


class FixedCutoffs(Manifest):
    """Outside the design and the checkpoints, which the server can have replaced."""

    FILE, KIND = "cutoffs.safetensors", "list of cut-offs"

    ids: str
    """A digest of the table's ids."""
    times: StoredRows
    """In the order of the ids, with NaN where there is none yet."""


class OwnCutoffs:
    """Rows are places in the ids of `events`, as the catalog has them."""

    def __init__(self, events: Events, settings: PartySettings) -> None:
        self._events, self._settings = events, settings
        self._given: Seconds | None = None
        self.places: Ints = np.full(len(events.ids), -1)
        """Each row's place in the features of the run, or -1."""

    def answer(self, sent: m.Array, catalog: OwnCatalog, matched: AskedRows) -> m.Eventless:
        if sent.shape[1] != 2 or len(np.unique(sent[:, 0])) < len(sent):
            raise ProtocolError("sent cut-offs that are not one for each row")
        matched.admit(rows := catalog.rows(sent[:, 0]))
        self._settings.consent.count_people(self._events.ids[row] for row in rows.tolist())
        self._given = self._fix(rows, sent[:, 1].astype(np.float64))
        lacking = sent[~np.isin(rows, self._events.held(self._given)), 0]
        self._settings.record_sent("rows without an earlier event", count=len(lacking))
        return m.Eventless(lacking)

    def begun(self, timed: bool) -> EventFeatures:
        """The features as of the last cut-offs, or of the table's end if the job sends none."""
        cutoffs = self._given if timed else self._fix(np.arange(len(self.places)), None)
        if cutoffs is None:
            raise ProtocolError("sent Roster before any cut-offs")
        events = self._events
        if late := np.count_nonzero(cutoffs > events.end + events.config.windows[0] * DAY):
            log.warning(
                "%s ends at %s, well before the times of %d rows, whose newer events it may lack.",
                *(events.source.path, shown(events.end), late),
            )
        return self._features(cutoffs)

    def resumed(self, cutoffs: Seconds) -> EventFeatures:
        fixed = FixedCutoffs.load(self._settings.folder)
        self._settings.require_same_data(fixed.ids, _digest(self._events))
        return self._features(cutoffs)

    def in_features(self, rows: Ints) -> Ints:
        if (self.places[rows] < 0).any():
            raise ProtocolError("asked for rows that have no cut-off, or no event before it")
        return self.places[rows]

    def _features(self, cutoffs: Seconds) -> EventFeatures:
        features = EventFeatures(self._events, cutoffs)
        self.places[:] = -1
        self.places[features.held] = np.arange(len(features.held))
        return features

    def _fix(self, rows: Ints, times: Seconds | None) -> Seconds:
        """The cut-offs of these rows alone, stored before anything is worked out from them.
        Without `times`, a row that has none yet gets the table's end."""
        folder, digest = self._settings.folder, _digest(self._events)
        cutoffs, fixed = np.full((2, len(self.places)), np.nan)
        if before := FixedCutoffs.find(folder):
            self._settings.require_same_data(before.ids, digest)
            fixed[:] = before.times
        new = np.isnan(fixed[rows])
        if times is not None and (fixed[rows] != times)[~new].any():
            raise ConsentError(
                "The server has sent another time for a row than before, and this client takes "
                "one for each in a run. Start a new run in new folders."
            )
        fixed[rows[new]] = self._events.end if times is None else times[new]
        FixedCutoffs(ids=digest, times=fixed).save(folder)
        cutoffs[rows] = fixed[rows]
        return np.asarray(cutoffs)


def as_trained(features: EventFeatures, folder: Path) -> EventFeatures:
    """As of the cut-offs of the run in `folder`, if that had a table of the same ids."""
    fixed = FixedCutoffs.find(folder)
    same = fixed and fixed.ids == _digest(features.events)
    return EventFeatures(features.events, fixed.times) if fixed and same else features


def _digest(events: Events) -> str:
    return hashlib.sha256("\0".join(events.ids).encode()).hexdigest()
