"""Finds the server's ids in each party's catalog, privately or in plain text."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
from numpy.typing import NDArray

from securesplit.core import limits
from securesplit.core.crypto.cache import MatchCache
from securesplit.core.crypto.matching import PROOF_BYTES, Catalog, Query, Rows, derive, proofs
from securesplit.core.errors import ProtocolError
from securesplit.core.progress import report_progress
from securesplit.proto import messages as m
from securesplit.server.parties.pool import PartyPool

_PIECE = limits.IDS_A_MESSAGE
_PIECE_BYTES = _PIECE * m.POINT_BYTES


class IdIndex:
    """One party's catalog, as far as it has arrived."""

    def __init__(self, plain: bool) -> None:
        self.total: int | None = None
        self.ids: dict[str, int] | None = {} if plain else None
        self.tags = Catalog()
        self.proofs = np.empty((0, PROOF_BYTES), np.uint8)
        """By position, for those that `find` has found."""
        self.positions = np.empty(0, np.int64)
        """Of the ids given to `find_ids`, or -1."""

    def __len__(self) -> int:
        return len(self.tags if self.ids is None else self.ids)

    def add(self, piece: m.IdList) -> None:
        if not 0 < piece.total <= limits.IDS or self.total not in (None, piece.total):
            raise ProtocolError(f"announced {piece.total:,} ids; the limit is {limits.IDS:,}")
        self.total = piece.total
        due = min(len(self) + _PIECE, piece.total)
        if self.ids is None:
            self.tags.extend(piece.tags)
        elif any(len(text) > limits.ID_BYTES for text in piece.ids):
            raise ProtocolError(f"sent an id of over {limits.ID_BYTES} bytes")
        else:
            self.ids.update((text, index) for index, text in enumerate(piece.ids, len(self)))
        if len(self) != due:
            raise ProtocolError("sent the wrong number of ids, or one of them twice")
        if len(self) == self.total:
            # The first search sorts the tags, which no request should have to wait for.
            self.tags.find(piece.tags[:0])

    def find(self, outputs: Rows) -> NDArray[np.int64]:
        if not len(self.proofs):
            self.proofs = np.zeros((len(self), PROOF_BYTES), np.uint8)
        positions = self.tags.find(derive("tag", outputs))
        self.proofs[positions[positions >= 0]] = proofs(outputs[positions >= 0])
        return positions


def find_ids(
    pool: PartyPool, parties: Collection[str], ids: Sequence[str], cache: MatchCache | None
) -> dict[str, IdIndex]:
    """The catalogs of those parties that stay connected, each with its `positions`. Without a
    cache, ids travel in plain text."""
    if cache is None or not parties:
        indexes = _fetch_indexes(pool, parties, plain=True)
        for index in indexes.values():
            assert index.ids is not None
            index.positions = np.array([index.ids.get(text, -1) for text in ids], np.int64)
        return indexes
    blinding = ThreadPoolExecutor(1)
    try:
        # The server blinds its ids while the parties make their tags.
        pieces = (ids[start : start + _PIECE] for start in range(0, len(ids), _PIECE))
        queries = blinding.map(partial(Query, cache=cache), pieces)
        indexes = _fetch_indexes(pool, parties, plain=False)
        _match(pool, indexes, queries, len(ids))
    finally:
        blinding.shutdown(cancel_futures=True)
    cache.save()
    return {party: index for party, index in indexes.items() if party in pool.links}


def _fetch_indexes(pool: PartyPool, parties: Collection[str], plain: bool) -> dict[str, IdIndex]:
    indexes = {party: IdIndex(plain) for party in parties}
    while requests := {
        party: m.ListIds(len(id_index))
        for party, id_index in indexes.items()
        if party in pool.links and len(id_index) != id_index.total
    }:
        pool.ask(
            requests,
            lambda party, reply: indexes[party].add(m.expect(reply, m.IdList)),
            _PIECE_BYTES,
        )
        total = sum(id_index.total or 0 for id_index in indexes.values())
        report_progress("Receiving id lists", sum(map(len, indexes.values())), total)
    return {party: id_index for party, id_index in indexes.items() if party in pool.links}


def _match(
    pool: PartyPool, indexes: Mapping[str, IdIndex], queries: Iterable[Query], count: int
) -> None:
    """The server unblinds each piece while the parties answer the next."""
    for index in indexes.values():
        index.positions = np.full(count, -1)

    def ask(query: Query) -> dict[str, Rows]:
        return pool.ask(
            dict.fromkeys(indexes, m.Match(query.points)),
            lambda _, reply: query.checked(m.expect(reply, m.Matched).points),
            _PIECE_BYTES,
        )

    def unblind(start: int, query: Query, answers: dict[str, Rows]) -> None:
        for party, answer in answers.items():
            found = indexes[party].find(query.outputs(answer, party))
            indexes[party].positions[start : start + _PIECE] = found

    with ThreadPoolExecutor(1) as unblinding:
        last = unblinding.submit(lambda: None)
        for start, query in zip(range(0, count, _PIECE), queries, strict=True):
            if not (answers := ask(query)):
                break
            last.result()
            last = unblinding.submit(unblind, start, query, answers)
            if count > _PIECE:
                report_progress("Matching ids", start + len(query.points), count)
        last.result()
