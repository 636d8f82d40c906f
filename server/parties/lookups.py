"""Asking a party that looks its rows up live, to which ids go as they are."""

from collections.abc import Sequence

import numpy as np

from securesplit.core.errors import ProtocolError
from securesplit.proto import messages as m
from securesplit.server.parties.reasons import checked_names
from securesplit.server.parties.sealed_rows import Blocks


def lookup_for(ticket: int, calls: Sequence[Sequence[str]]) -> m.Lookup:
    return m.Lookup(ticket, tuple(dict.fromkeys(id_ for ids in calls for id_ in ids)))


def found_blocks(
    request: m.Lookup, calls: Sequence[Sequence[str]], width: int, replies: Sequence[m.Message]
) -> list[Blocks] | None:
    """For each call's ids, from the reply and that to Explain. None if the database is away."""
    found = m.expect(replies[0], m.Found)
    held, count = found.held, len(found.held)
    if len(set(held)) < count or max(held, default=-1) >= len(request.ids):
        raise ProtocolError("sent rows for ids that were not asked for")
    values = m.checked_block(found, request.ticket, count, width)
    names = checked_names(replies[1], count, width) if replies[1:] else None
    if found.unavailable:
        return None
    row_of = {request.ids[place]: row for row, place in enumerate(held)}
    blocks = []
    for ids in calls:
        rows = np.array([row_of.get(id_, -1) for id_ in ids], np.int64)
        some = rows[rows >= 0]
        blocks.append(Blocks(rows >= 0, values[some], None if names is None else names[some]))
    return blocks
