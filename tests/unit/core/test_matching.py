import hashlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from nacl import bindings
from support.matching import positions_of, tags_of

from securesplit.core.crypto import matching
from securesplit.core.crypto.cache import MatchCache
from securesplit.core.crypto.matching import Catalog, PartyKey, Query
from securesplit.core.errors import ProtocolError

P = 2**255 - 19
A = 486662
ORDER_EIGHT = 325606250916557431795983626356110631294008115727848805560023387167927233504


def catalog_of(key, ids, piece=3):
    catalog = Catalog()
    for start in range(0, len(ids), piece):
        catalog.extend(tags_of(key, ids[start : start + piece]))
    return catalog


def join(held, wanted):
    position = {text: index for index, text in enumerate(held)}
    return [position.get(text, -1) for text in wanted]


def as_rows(*numbers):
    data = b"".join(number.to_bytes(32, "little") for number in numbers)
    return np.frombuffer(data, np.uint8).reshape(-1, 32)


def on_curve(u):
    return pow(u**3 + A * u**2 + u, (P - 1) // 2, P) == 1


ids = st.one_of(st.text(max_size=4), st.sampled_from(["7", "007", "7.0", " 7", "7\0", "", "é"]))


@given(st.lists(st.lists(ids, unique=True), min_size=1, max_size=2), st.lists(ids))
def test_one_query_gives_every_party_s_plain_join(parties, wanted):
    query = Query(wanted)
    for held in parties:
        key = PartyKey()
        catalog = catalog_of(key, held)
        found = positions_of(query, key.answer(query.points), catalog)
        assert len(catalog) == len(held)
        assert found.dtype == np.int64
        assert found.tolist() == join(held, wanted)


def test_threads_and_pieces_keep_the_order(monkeypatch):
    monkeypatch.setattr(matching, "_LEAST", 2)
    monkeypatch.setattr(matching, "_MOST", 7)
    held, wanted = [str(n) for n in range(0, 300, 2)], [str(n) for n in range(300, 0, -3)]
    key, query = PartyKey(), Query(wanted)
    answer = np.concatenate([key.answer(piece) for piece in np.array_split(query.points, 3)])
    assert positions_of(query, answer, catalog_of(key, held, 64)).tolist() == join(held, wanted)


def test_a_catalog_grows_after_a_lookup_and_tells_near_tags_apart():
    catalog = Catalog()
    catalog.extend(as_rows(1, 0))
    wanted = as_rows(0, 1, 2**248, 2**248 + 1, 2**256 - 1)
    assert catalog.find(wanted).tolist() == [1, 0, -1, -1, -1]
    catalog.extend(as_rows(2**248 + 1))
    assert catalog.find(wanted).tolist() == [1, 0, -1, 2, -1]


@given(st.text(), st.binary(min_size=32, max_size=32))
def test_a_tag_is_what_the_docs_specify(text, secret):
    digest = hashlib.sha256(b"securesplit/match/1/id\0" + text.encode()).digest()
    u = -A * pow(1 + 2 * (int.from_bytes(digest, "little") % 2**255) ** 2, -1, P) % P
    u = u if on_curve(u) else (-u - A) % P
    for _ in range(3):
        u = (u * u - 1) ** 2 * pow(4 * u * (u * u + A * u + 1), -1, P) % P
    keyed = bindings.crypto_scalarmult(secret, u.to_bytes(32, "little"))
    key = PartyKey(MatchCache(secret=secret))
    expected = hashlib.sha256(b"securesplit/match/1/tag\0" + digest + keyed).digest()
    assert tags_of(key, [text]).tobytes() == expected


def test_a_dictionary_search_finds_hashed_ids_but_nothing_in_the_exchange():
    dictionary = [f"{number:04}" for number in range(1000)]
    held, wanted = dictionary[:100], dictionary[50:150]
    digests = matching._split(matching._digests(dictionary))
    points = matching._to_curve(digests)
    outputs = [digest + point for digest, point in zip(digests, points, strict=True)]
    own = Query(dictionary)
    guesses = [
        [hashlib.sha256(text.encode()).digest() for text in dictionary],
        digests,
        points,
        [hashlib.sha256(b"securesplit/match/1/tag\0" + one).digest() for one in outputs],
        matching._split(tags_of(PartyKey(), dictionary)),
        matching._split(own.points),
    ]

    def search(capture):
        pairs = (pair for guess in guesses for pair in zip(dictionary, guess, strict=True))
        return {text for text, value in pairs if value in capture}

    key, query = PartyKey(), Query(wanted)
    exchange = np.concatenate([tags_of(key, held), query.points, key.answer(query.points)])
    assert search(b"".join(hashlib.sha256(text.encode()).digest() for text in held)) == set(held)
    assert search(exchange.tobytes()) == set()


def test_no_point_shows_a_bit_by_lying_on_the_twist():
    names = [str(number) for number in range(64)]

    def sides(points):
        return {on_curve(int.from_bytes(point, "little")) for point in points}

    digests = matching._split(matching._digests(names))
    assert sides(matching._multiply([b"k" * 32] * len(names), digests)) == {True, False}
    assert sides(matching._split(Query(names).points)) == {True}


def test_a_party_cannot_pass_one_id_off_as_others():
    key, query = PartyKey(), Query(["known", "unknown", "another"])
    repeated = key.answer(query.points[[0, 0, 0]])
    assert positions_of(query, repeated, catalog_of(key, ["known"])).tolist() == [0, -1, -1]


@pytest.mark.parametrize(
    "bad",
    [as_rows(u) for u in (0, 1, ORDER_EIGHT, pow(ORDER_EIGHT, -1, P), P - 1, P, P + 9, 2**255 + 9)]
    + [np.ones(32, np.uint8), np.ones((1, 31), np.uint8), np.ones((1, 32), np.int64)],
)
def test_bad_points_are_refused_on_both_sides(bad):
    with pytest.raises(ProtocolError):
        PartyKey().answer(bad)
    with pytest.raises(ProtocolError):
        positions_of(Query(["a"]), bad, Catalog())


def test_bad_catalogs_and_short_answers_are_refused():
    key, query = PartyKey(), Query(["a", "b"])
    answer = key.answer(query.points)
    with pytest.raises(ProtocolError, match="twice"):
        positions_of(query, answer, catalog_of(key, ["x", "a", "b", "x"]))
    with pytest.raises(ProtocolError, match="2 points were sent, 1 came back"):
        positions_of(query, answer[:1], Catalog())
    with pytest.raises(ProtocolError, match="tags"):
        Catalog().extend(np.ones((2, 16), np.uint8))


def test_an_id_gives_the_same_point_under_the_same_secret_and_under_no_other():
    secret = MatchCache(secret=bytes(range(32)))
    first, again = Query(["a", "b"], secret).points, Query(["c", "a"], secret).points
    others = [Query(["a"], MatchCache()).points, Query(["a"]).points, Query(["a"]).points]
    assert np.array_equal(first[0], again[1])
    assert len(np.unique(np.concatenate([first, again, *others]), axis=0)) == 6
