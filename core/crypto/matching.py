"""Private id matching: Diffie-Hellman on Curve25519, as specified in docs/reference/matching.md.

A party publishes one tag for each of its ids. Only its key can make a tag, so the server gets the
tags of its own ids by sending them blinded, and looks those up. Tags and points travel as uint8
arrays of shape [n, 32].

This is an oblivious pseudorandom function. Its *output* for an id is the id's digest with its keyed
point, which never travels. The tag is one of the values that `derive` makes of it.
"""

import hashlib
import math
import os
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import repeat
from typing import Literal

import numpy as np
from nacl import bindings
from numpy.typing import NDArray

from securesplit.core.crypto.cache import WIDTH, Compute, MatchCache, as_keys
from securesplit.core.crypto.cache import Rows as Rows
from securesplit.core.errors import ProtocolError

PROOF_BYTES = 12
_FIELD = 2**255 - 19
_ORDER = 2**252 + 27742317777372353535851937790883648493
_CLAMPED = 2**251
_ID_DOMAIN = b"securesplit/match/1/id\0"
# Every u below the field's size that X25519 takes to zero.
_SMALL_ORDER = [
    u.to_bytes(WIDTH, "little")
    for u in (
        *(0, 1, _FIELD - 1),
        325606250916557431795983626356110631294008115727848805560023387167927233504,
        39382357235489614581723060781553021112529911719440698176882885853963445705823,
    )
]
# Rows that a thread takes at a time: enough to be worth starting it, and few enough for memory.
_LEAST, _MOST = 64, 2048


class PartyKey:
    """A party's secret. Without a cache to take it from, it is a new one."""

    def __init__(self, cache: MatchCache | None = None) -> None:
        self._cache = cache or MatchCache()

    def outputs(self, ids: Sequence[str]) -> Rows:
        def work(digests: Rows) -> list[bytes]:
            return _multiply(repeat(self._cache.secret), _to_curve(_split(digests)))

        # With the id inside the tag, a party cannot claim an id that it does not know.
        digests = _digests(ids)
        return np.hstack([digests, self._cache.points("listed", digests, _on_all_cores(work))])

    def answer(self, points: Rows) -> Rows:
        """The server's blinded points, each multiplied by this key."""
        _check_points(points)
        work = _on_all_cores(lambda some: _multiply(repeat(self._cache.secret), _split(some)))
        return self._cache.points("answered", points, work)


class Catalog:
    """One party's tags, as the server holds them. A tag's position names that party's row."""

    def __init__(self) -> None:
        self._tags = bytearray()
        self._order: NDArray[np.intp] | None = None

    def __len__(self) -> int:
        return len(self._tags) // WIDTH

    def extend(self, tags: Rows) -> None:
        _check_shape(tags, "tags")
        self._tags += tags.tobytes()
        self._order = None

    def find(self, tags: Rows) -> NDArray[np.int64]:
        """Each tag's position, or -1. The first call after `extend` sorts the catalog."""
        if not self._tags:
            return np.full(len(tags), -1, np.int64)
        held = np.frombuffer(self._tags, f"S{WIDTH}")
        if self._order is None:
            order = np.argsort(held)
            ranked = held[order]
            if (ranked[1:] == ranked[:-1]).any():
                raise ProtocolError("The catalog holds a tag twice. Each id may be listed once.")
            self._order = order
        wanted = np.frombuffer(tags.tobytes(), held.dtype)
        ranks = np.searchsorted(held, wanted, sorter=self._order)
        nearest = self._order[np.minimum(ranks, len(held) - 1)]
        return np.where(held[nearest] == wanted, nearest, -1).astype(np.int64)


class Query:
    """The server's ids, each under a blind of its own that is made from a secret.

    An id gives the same point under the same secret. Without a cache that has one, the query draws
    its own, and can be linked to no other. The same `points` may go to every party: all of them
    together still lack the secret.
    """

    def __init__(self, ids: Sequence[str], cache: MatchCache | None = None) -> None:
        self._cache, self._digests = cache or MatchCache(), _digests(ids)

        def work(some: Rows) -> list[bytes]:
            digests = _split(some)
            return _multiply(_scalars(_blinds(self._cache.secret, digests)), _to_curve(digests))

        self.points = self._cache.points("blinded", self._digests, _on_all_cores(work))

    def checked(self, answer: Rows) -> Rows:
        """A party's answer to all of `points`. After this, `outputs` cannot fail."""
        _check_points(answer)
        if len(answer) != len(self.points):
            raise ProtocolError(f"{len(self.points)} points were sent, {len(answer)} came back.")
        return answer

    def outputs(self, answer: Rows, party: str = "") -> Rows:
        """`party` is whose answer it is, for the cache."""

        def work(pairs: Rows) -> list[bytes]:
            blinds = _blinds(self._cache.secret, _split(pairs[:, :WIDTH]))
            return _multiply(_scalars(_unblinds(blinds)), _split(pairs[:, WIDTH:]))

        pairs = np.hstack([self._digests, self.checked(answer)])
        keyed = self._cache.points(f"from-{party}", pairs, _on_all_cores(work))
        return np.hstack([self._digests, keyed])


def derive(purpose: Literal["tag", "record", "proof"], outputs: Rows) -> Rows:
    """32 bytes for each output, which say nothing of those for another purpose."""
    domain = f"securesplit/match/1/{purpose}\0".encode()
    return _joined(hashlib.sha256(domain + one).digest() for one in _split(outputs))


def proofs(outputs: Rows) -> Rows:
    """What shows the party that these ids were matched, since no one else can have it."""
    return derive("proof", outputs)[:, :PROOF_BYTES].copy()


def _digests(ids: Sequence[str]) -> Rows:
    return _joined(hashlib.sha256(_ID_DOMAIN + text.encode()).digest() for text in ids)


def _to_curve(digests: list[bytes]) -> list[bytes]:
    """Points of the prime-order subgroup, as the u = (1 + y) / (1 - y) that X25519 takes.

    A raw digest used as u would lie on the curve or on its twist, and show which through any blind.
    """
    edwards = map(bindings.crypto_core_ed25519_from_uniform, digests)
    ys = [int.from_bytes(point, "little") & (2**255 - 1) for point in edwards]
    pairs = zip(ys, _inverses([1 - y for y in ys], _FIELD), strict=True)
    return [((1 + y) * inverse % _FIELD).to_bytes(WIDTH, "little") for y, inverse in pairs]


def _inverses(numbers: list[int], prime: int) -> list[int]:
    """One inversion serves them all (Montgomery's trick)."""
    products = [1]
    for number in numbers:
        products.append(products[-1] * number % prime)
    inverse, found = pow(products.pop(), -1, prime), []
    for number in reversed(numbers):
        found.append(inverse * products.pop() % prime)
        inverse = inverse * number % prime
    return found[::-1]


def _blinds(secret: bytes, digests: list[bytes]) -> list[int]:
    """For each id, a number t such that X25519's clamping leaves 8t alone."""
    drawn = (hashlib.blake2b(digest, key=secret).digest() for digest in digests)
    return [_CLAMPED + int.from_bytes(one, "little") % _CLAMPED for one in drawn]


def _unblinds(blinds: list[int]) -> list[int]:
    # A scalar and its negative give the same u, and the larger of them is of the clamped form.
    return [max(one, _ORDER - one) for one in _inverses([64 * t for t in blinds], _ORDER)]


def _scalars(numbers: list[int]) -> list[bytes]:
    return [(8 * number).to_bytes(WIDTH, "little") for number in numbers]


def _multiply(scalars: Iterable[bytes], points: list[bytes]) -> list[bytes]:
    return list(map(bindings.crypto_scalarmult, scalars, points))


def _check_shape(rows: Rows, what: str) -> None:
    if rows.dtype != np.uint8 or rows.shape[1:] != (WIDTH,):
        raise ProtocolError(
            f"Id matching takes {what} as uint8 [n, {WIDTH}], not {rows.dtype} {list(rows.shape)}."
        )


def _check_points(points: Rows) -> None:
    _check_shape(points, "points")
    high = points[points[:, -1] >= 0x7F]
    if any(int.from_bytes(point, "little") >= _FIELD for point in _split(high)):
        raise ProtocolError("A point sent for id matching is not a number below 2^255 - 19.")
    if np.isin(as_keys(points), _SMALL_ORDER).any():
        raise ProtocolError("A point sent for id matching has a small order.")


def _split(rows: Rows) -> list[bytes]:
    data, width = rows.tobytes(), rows.shape[1]
    return [data[start : start + width] for start in range(0, len(data), width)]


def _joined(values: Iterable[bytes]) -> Rows:
    return np.frombuffer(b"".join(values), np.uint8).reshape(-1, WIDTH)


def _on_all_cores(work: Callable[[Rows], list[bytes]]) -> Compute:
    """libsodium works without Python's lock, so threads can share the rows."""

    def compute(rows: Rows) -> Rows:
        cores = os.cpu_count() or 1
        if (threads := min(cores, len(rows) // _LEAST)) < 2:
            return _joined(work(rows))
        parts = np.array_split(rows, threads * math.ceil(len(rows) / threads / _MOST))
        with ThreadPoolExecutor(threads) as pool:
            return np.concatenate(list(pool.map(lambda part: _joined(work(part)), parts)))

    return compute
