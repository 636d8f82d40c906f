"""The secret from which ordinary serving makes each id's blind.

An id then looks the same to a partner every time, also after a restart and from another replica,
which lets the partner's cap on ids count people. It is no seed, since a user may choose those.
"""

import logging
import secrets
from pathlib import Path

from securesplit.core.crypto.cache import stored_secret
from securesplit.core.errors import RunError
from securesplit.core.storage.run_folder import RunFolder

log = logging.getLogger(__name__)


def blinding_secret(home: Path) -> bytes:
    """That of the folder that is served from, which the first server to need one makes."""
    try:
        return stored_secret(RunFolder(home).blinding)
    except RunError as error:
        log.warning("After a restart, partners will count every id as a new one. %s", error)
        return secrets.token_bytes(32)
