import contextlib
import hashlib
import re

from securesplit.attacks.protocol.relay import Relay
from securesplit.core.crypto.matching import _digests, _split, _to_curve

HASHES = ("md5", "sha1", "sha256", "sha512", "blake2b", "sha3_256")


def dictionary_search(data, dictionary):
    """The ids that show in `data`: as text, hashed, or as our own unkeyed digest or point."""
    digests = _split(_digests(dictionary))
    # A run's id and a checkpoint's name are random hexadecimal, which may well hold "c0244".
    text, found = re.sub(rb"(?<![0-9a-f])[0-9a-f]{8,24}(?![0-9a-f])", b" ", data), set()
    for id_, digest, point in zip(dictionary, digests, _to_curve(digests), strict=True):
        hashed = [hashlib.new(name, id_.encode()).digest()[:16] for name in HASHES]
        forms = [digest, point, *hashed, *(one.hex().encode() for one in hashed)]
        if id_.encode() in text or any(form in data for form in forms):
            found.add(id_)
    return found


@contextlib.contextmanager
def wiretap(target):
    """Yields an address that leads to `target`, and a list with each direction's bytes."""
    with contextlib.closing(Relay(target, record=True)) as relay:
        yield relay.address, relay.captured
