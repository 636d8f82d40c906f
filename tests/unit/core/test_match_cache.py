import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.matching import positions_of, tags_of

from securesplit.core.crypto import matching
from securesplit.core.crypto.cache import MatchCache
from securesplit.core.crypto.matching import Catalog, PartyKey, Query
from securesplit.core.errors import InputError


def matched(folder, held, wanted):
    party, server = MatchCache(folder / "party"), MatchCache(folder / "server")
    key, query, catalog = PartyKey(party), Query(wanted, server), Catalog()
    catalog.extend(tags_of(key, held))
    found = positions_of(query, key.answer(query.points), catalog)
    party.save()
    server.save()
    return found.tolist()


@pytest.fixture
def multiplied(monkeypatch):
    points, real = [], matching._multiply
    monkeypatch.setattr(matching, "_multiply", lambda k, some: points.extend(some) or real(k, some))
    return points


some_ids = st.lists(st.sampled_from("abcdefgh"), unique=True)


@settings(max_examples=20)
@given(
    st.lists(st.tuples(some_ids, some_ids, st.sampled_from(["", "party", "server"])), max_size=4)
)
def test_every_matching_equals_a_plain_join_whatever_came_before(rounds):
    with tempfile.TemporaryDirectory() as folder:
        for held, wanted, forgetful in rounds:
            Path(folder, forgetful, "secret.json").unlink(missing_ok=True)
            expected = [held.index(one) if one in held else -1 for one in wanted]
            assert matched(Path(folder), held, wanted) == expected


def test_only_new_ids_are_multiplied_and_one_that_has_gone_is_forgotten(tmp_path, multiplied):
    matched(tmp_path, [*"abc"], [*"bcd"])
    assert len(multiplied) == 3 + 3 * 3
    multiplied.clear()
    assert matched(tmp_path, [*"cbx"], [*"xbc"]) == [2, 1, 0]
    assert len(multiplied) == 1 + 3
    stored = b"".join(file.read_bytes() for file in tmp_path.rglob("*.safetensors"))
    kept = [digest.tobytes() in stored for digest in matching._digests([*"abcdx"])]
    assert kept == [False, True, True, False, True]


def test_without_a_cache_no_tag_repeats(tmp_path):
    assert not np.array_equal(tags_of(PartyKey(), ["a"]), tags_of(PartyKey(), ["a"]))
    assert np.array_equal(*(tags_of(PartyKey(MatchCache(tmp_path)), ["a"]) for _ in range(2)))
    assert (tmp_path / "secret.json").stat().st_mode & 0o077 == 0


def test_damaged_points_are_made_again_and_a_damaged_secret_is_named(tmp_path, caplog):
    matched(tmp_path, ["a"], ["a"])
    (tmp_path / "party" / "listed.safetensors").write_text("cut short")
    assert matched(tmp_path, ["a"], ["a"]) == [0]
    assert "listed.safetensors is damaged" in caplog.text
    (tmp_path / "party" / "secret.json").write_text('{"format": 1}')
    with pytest.raises(InputError, match=r"secret\.json.*delete it"):
        matched(tmp_path, ["a"], ["a"])
