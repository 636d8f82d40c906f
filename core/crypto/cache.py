"""What a side keeps of one id matching for the next: its secret, and the points made with it."""

import hashlib
import logging
import secrets
import threading
from collections.abc import Callable
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from securesplit.core import limits
from securesplit.core.errors import InputError, RunError
from securesplit.core.files import JSON_FORMAT, json_line, read_json, write_once
from securesplit.core.storage.state import load_state, save_state

log = logging.getLogger(__name__)

Rows = NDArray[np.uint8]
Compute = Callable[[Rows], Rows]

WIDTH = 32
_KIND = "matching cache"


def stored_secret(path: Path) -> bytes:
    """The first to need it makes it."""
    if not path.exists():
        write_once(path, json_line({"format": JSON_FORMAT, "secret": secrets.token_hex(WIDTH)}))
    try:
        if len(secret := bytes.fromhex(read_json(path)["secret"])) == WIDTH:
            return secret
    except (KeyError, TypeError, ValueError):
        pass
    raise InputError(f"{path} is damaged. Restore it, or delete it to have a new one made.")


class MatchCache:
    """Every costly step of matching makes a point from a row of bytes and the side's secret. So
    each step has a file of the rows that it last took, with their points."""

    def __init__(self, folder: Path | None = None, secret: bytes | None = None) -> None:
        """Without a folder nothing is kept, and the secret is the given one or a new one."""
        self._folder = folder
        if folder:
            secret = stored_secret(folder / "secret.json")
        self.secret = secret or secrets.token_bytes(WIDTH)
        self._steps: dict[str, _Step] = {}
        self._lock = threading.Lock()

    def points(self, step: str, rows: Rows, compute: Compute) -> Rows:
        """What `compute` makes of the rows. It gets only those that `step` has not taken before."""
        if not self._folder:
            return compute(rows)
        with self._lock:
            if step not in self._steps:
                self._steps[step] = _Step(self._folder / f"{step}.safetensors", self.secret)
            known = self._steps[step]
        return known.points(rows, compute)

    def save(self) -> None:
        """Only the rows since the last save stay, so an id that has gone leaves the cache too."""
        with self._lock:
            steps, self._steps = self._steps, {}
        try:
            for step in steps.values():
                step.save()
        except RunError as error:
            log.warning("The next matching will take as long as the first. %s", error)


class _Step:
    def __init__(self, path: Path, secret: bytes) -> None:
        self._path, self._owner = path, hashlib.sha256(b"cache\0" + secret).hexdigest()
        self._rows = self._points = np.empty((0, WIDTH), np.uint8)
        self._taken: list[tuple[Rows, Rows]] = []
        self._count = 0
        if not path.exists():
            return
        try:
            stored = load_state(path, _KIND)
        except InputError:
            log.warning("%s is damaged, and is made again.", path)
            return
        if stored["owner"] == self._owner:
            self._rows, self._points = stored["rows"], stored["points"]

    def points(self, rows: Rows, compute: Compute) -> Rows:
        points, new = np.empty((len(rows), WIDTH), np.uint8), np.ones(len(rows), np.bool_)
        if len(known := as_keys(self._rows)):
            places = np.minimum(known.searchsorted(as_keys(rows)), len(known) - 1)
            points[:], new = self._points[places], known[places] != as_keys(rows)
        points[new] = compute(rows[new])
        # The other side chooses how many rows come.
        if self._count + len(rows) <= limits.IDS:
            self._count += len(rows)
            self._taken.append((rows, points))
        return points

    def save(self) -> None:
        if self._taken:
            rows, points = map(np.concatenate, zip(*self._taken, strict=True))
            _, order = np.unique(as_keys(rows), return_index=True)
            state = {"owner": self._owner, "rows": rows[order], "points": points[order]}
            save_state(self._path, _KIND, state)


def as_keys(rows: Rows) -> NDArray[np.bytes_]:
    """Each row as one value, to sort and search by."""
    return np.ascontiguousarray(rows).view(f"S{rows.shape[1]}")[:, 0]
