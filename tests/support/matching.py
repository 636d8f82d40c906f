"""The two ends of id matching, without a wire."""

from securesplit.core.crypto.matching import derive


def tags_of(key, ids):
    return derive("tag", key.outputs(ids))


def positions_of(query, answer, catalog):
    return catalog.find(derive("tag", query.outputs(answer)))
