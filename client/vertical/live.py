"""A serving party that looks rows up in its database as the server names their ids."""

import contextlib
import logging
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from securesplit.client.consent import ConsentError
from securesplit.client.hook import Hook
from securesplit.client.settings import PartySettings
from securesplit.client.vertical.model import PartyModel
from securesplit.client.vertical.party import VerticalParty
from securesplit.core import limits
from securesplit.core.config.sides import PartyConfig
from securesplit.core.errors import InputError, ProtocolError
from securesplit.core.ids.keys import as_text, parts_of
from securesplit.core.inputs.features import EventFeatures, Features, TableFeatures, read_features
from securesplit.core.inputs.tabular import TableEncoder
from securesplit.core.storage import State
from securesplit.core.tables.events.reduction import NOW
from securesplit.core.tables.sources.databases import Row
from securesplit.core.tables.sources.live import LiveTable, first_rows
from securesplit.core.tables.sources.queries import FetchedRows
from securesplit.core.tables.table import open_table
from securesplit.proto import messages as m
from securesplit.proto.capabilities import LOOKUP

log = logging.getLogger(__name__)

# The rows of each id, of which only a table of events may have several.
RowsById = Mapping[str, list[Row]]


class _Encoded(Features):
    def __init__(self, ids: list[str], inputs: NDArray[np.float32]) -> None:
        self.ids, self._inputs = ids, inputs

    def fit(self, rows: NDArray[Any]) -> State:
        raise NotImplementedError

    def encode(self, preprocessing: State) -> NDArray[np.float32]:
        return self._inputs


class LiveParty(VerticalParty):
    """Starts on the query's first rows, which show that it fits the model and are never served."""

    def __init__(self, settings: PartySettings, hook: Hook) -> None:
        own = settings.own
        if not own.database:
            raise InputError("Live look-ups need a database. Give --database, or leave out --live.")
        if own.images:
            raise InputError("Images are read at the start and at a reload. Leave out --live.")
        if type(hook) is not Hook:
            raise InputError("An attack needs all of its rows. Leave out --live.")
        first = open_table(first_rows(own), settings.id_setting, repeats=bool(own.events))
        if first.ids != first.written_ids():
            raise InputError(
                f"A look-up would not find the ids in {own}, which are not in their normal form. "
                "Normalise them in the query, as with lower(id), or leave out --live."
            )
        super().__init__(settings, hook, read_features(first_rows(own), settings.id_setting))
        assert self._model
        self._id_columns, self._table = first.id_columns, LiveTable(own)
        self._finished = self._model
        self._encoder = TableEncoder.from_state(self._model.design.preprocessing["table"])
        self._is_plain = type(self._features) is TableFeatures
        self._found_none: int | None = None
        """The ticket of the last Lookup, if that has no rows to explain."""

    def hello(self) -> m.Hello:
        hello = super().hello()
        return replace(hello, supports=(*hello.supports, LOOKUP))

    def staleness(self) -> None:
        """Its events are as of each call."""

    def _act(self, message: m.Message, welcome: m.Welcome) -> m.FromParty | None:
        match message:
            case m.Lookup():
                return self._look_up(message, welcome)
            case m.Explain(ticket) if ticket == self._found_none:
                return m.Reasons(np.zeros((0, welcome.embedding * limits.NAMED_COLUMNS), int), ())
            case m.Explain():
                return super()._act(message, welcome)
        raise ConsentError(
            "The server does not send the ids that live look-ups need. Have it upgraded, or start "
            "the client without --live."
        )

    def _look_up(self, request: m.Lookup, welcome: m.Welcome) -> m.Found:
        ticket, places = request.ticket, {id_: place for place, id_ in enumerate(request.ids)}
        if len(places) < len(request.ids):
            raise ProtocolError("asked for an id twice at once")
        # The answer shows whether it holds an id, so those that it lacks count too.
        self.settings.consent.count_people(places)
        self._scored, self._found_none = None, ticket
        nothing = np.empty((0, self._finished.design.embedding), np.float32)
        # The other half is for the model, and for the way back.
        until = time.monotonic() + (seconds := welcome.step_seconds / 2)
        if (fetched := self._fetch([*places], seconds)) is None:
            return m.Found(ticket, nothing, unavailable=True)
        self.settings.record_sent("answers to look-ups", count=len(places))
        if (model := self._model_on(*fetched, until)) is None:
            return m.Found(ticket, nothing)
        self._model, self._features, self._found_none = model, model.features, None
        rows = np.arange(len(ids := model.features.ids))
        sent = self._embed(model, m.Embed(ticket, rows), rows, welcome)
        return m.Found(
            ticket, m.expect(sent, m.Embedding).block, tuple(map(places.__getitem__, ids))
        )

    def _fetch(self, ids: list[str], seconds: float) -> tuple[list[str], RowsById] | None:
        names = self._id_columns
        keys = [parts_of(id_) if len(names) > 1 else [id_] for id_ in ids]
        keys = [key for key in keys if len(key) == len(names)]
        wanted = {name: [key[n] for key in keys] for n, name in enumerate(names)}
        if (fetched := self._table.fetch(wanted, seconds)) is None:
            return None
        (header, rows), asked, by_id = fetched, set(ids), defaultdict(list)
        columns = [header.index(name) for name in names]
        for row in rows:
            if (id_ := as_text([(row[n] or "").strip() for n in columns])) in asked:
                by_id[id_].append(row)
        return header, by_id

    def _model_on(self, header: list[str], rows: RowsById, until: float) -> PartyModel | None:
        """On the ids whose rows it can read, so that one bad row spoils no other's answer."""

        def attempt(ids: list[str]) -> PartyModel | None:
            with contextlib.suppress(InputError):
                return self._finished.on(self._features_of(header, {id_: rows[id_] for id_ in ids}))
            return None

        def readable(failed: list[str]) -> Iterator[str]:
            middle = len(failed) // 2
            for half in (failed[:middle], failed[middle:]):
                if middle and time.monotonic() < until:
                    yield from half if attempt(half) else readable(half)

        if not rows:
            return None
        if model := attempt([*rows]):
            return model
        good = [*readable([*rows])]
        # The reason would quote an id or a value.
        log.warning(
            "%s: %d ids are left out, as some rows cannot be read. `securesplit check` says why.",
            *(self.settings.own, len(rows) - len(good)),
        )
        return attempt(good) if good else None

    def _features_of(self, header: list[str], by_id: RowsById) -> Features:
        own, rows = self.settings.own, [row for some in by_id.values() for row in some]
        if self._is_plain and len(rows) == len(by_id):
            # Without a table, which would take some tenths of a second to make and read.
            cells = {name: [row[n] or "" for row in rows] for n, name in enumerate(header)}
            return _Encoded([*by_id], self._encoder.encode_given(cells, len(rows), own.read))
        features = read_features(_holding(own, header, rows), cutoffs=dict.fromkeys(by_id, NOW))
        if not isinstance(features, EventFeatures):
            return features
        # Its own `encode` would log the columns at every call.
        features.follow(self._finished.design.preprocessing["events"])
        return _Encoded(features.ids, self._encoder.encode(features.table))


def _holding(own: PartyConfig, header: list[str], rows: Sequence[Row]) -> PartyConfig:
    return own.model_copy(update={"database": None, "data": FetchedRows(str(own), header, rows)})
