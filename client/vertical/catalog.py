"""A party's ids as the server gets to know them."""

import threading
from typing import Any

import numpy as np
from numpy.typing import NDArray

from securesplit.core import limits
from securesplit.core.crypto.cache import MatchCache
from securesplit.core.crypto.matching import PROOF_BYTES, PartyKey, derive, proofs
from securesplit.core.errors import InputError, ProtocolError
from securesplit.core.progress import report_progress
from securesplit.core.scores.objective import Ints
from securesplit.core.seeds import generator
from securesplit.proto.messages import IdList


class OwnCatalog:
    """Lists ids in a secret order, since a position in the file or the alphabet gives one away."""

    def __init__(self, ids: list[str], seed: int, cache: MatchCache | None = None) -> None:
        if len(ids) > limits.IDS:
            raise InputError(f"The file has {len(ids):,} rows. Keep at most {limits.IDS:,}.")
        self._ids = ids
        by_id = np.array(sorted(range(len(ids)), key=ids.__getitem__), np.int64)
        self._rows: Ints = by_id[generator(seed, "catalog").permutation(len(ids))]
        self._cache = cache or MatchCache()
        self._key = PartyKey(self._cache)
        self._tags: dict[int, NDArray[np.uint8]] = {}
        """By offset. Making them is slow, and every new stream asks for them again."""
        self._proofs: dict[int, NDArray[np.uint8]] = {}
        self._lock = threading.Lock()

    def piece(self, offset: int, plain: bool) -> IdList:
        rows = self._rows[offset : offset + limits.IDS_A_MESSAGE]
        ids = tuple(map(self._ids.__getitem__, rows.tolist()))
        report_progress("Listing ids", offset + len(ids), len(self._ids))
        if plain:
            return IdList(len(self._ids), ids=ids)
        with self._lock:
            if (tags := self._tags.get(offset)) is None:
                tags = derive("tag", outputs := self._key.outputs(ids))
                # Whole pieces only, so that a server cannot make it keep more than one catalog.
                if ids and offset % limits.IDS_A_MESSAGE == 0:
                    self._tags[offset], self._proofs[offset] = tags, proofs(outputs)
                    if offset + len(ids) == len(self._ids):
                        self._cache.save()
        return IdList(len(self._ids), tags=tags)

    def answer(self, points: NDArray[np.uint8], training: bool) -> NDArray[np.uint8]:
        """Only training's are for the cache, since serving is asked without end."""
        key = self._key if training else PartyKey(MatchCache(secret=self._cache.secret))
        return key.answer(points)

    def proved(self, given: NDArray[np.uint8]) -> Ints:
        """The rows of the file that these are the proofs of."""
        if given.shape[1] != PROOF_BYTES or len(given) > len(self._ids):
            raise ProtocolError("sent proofs that do not fit the catalog")
        # Proofs come when matching is over.
        self._cache.save()
        known = np.zeros((len(self._ids), PROOF_BYTES), np.uint8)
        listed = np.zeros(len(self._ids), np.bool_)
        for offset, some in self._proofs.items():
            known[offset : offset + len(some)], listed[offset : offset + len(some)] = some, True
        text = f"S{PROOF_BYTES}"
        shown = np.isin(known.view(text)[:, 0], np.frombuffer(given.tobytes(), text))
        return self._rows[shown & listed]

    @property
    def order(self) -> Ints:
        """The row of the file at each position."""
        return self._rows

    def rows(self, positions: NDArray[Any]) -> Ints:
        """The rows of the file that these catalog positions stand for."""
        if not len(positions) or positions.max() >= len(self._rows):
            raise ProtocolError("asked for no rows, or for rows that are not in the catalog")
        return self._rows.take(positions)
