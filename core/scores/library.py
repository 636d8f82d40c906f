"""LightGBM, without the libraries that it imports merely because they are installed."""

import functools
import importlib
import sys
import threading
from typing import Any

from securesplit.core.errors import InputError

# Together they take 1.5 s and 120 MB, which is half of an idle partner.
_UNUSED = ("sklearn", "pandas", "pyarrow", "dask")
_lock = threading.Lock()


class _Hider:
    """Has those libraries look absent to the thread that made it."""

    def __init__(self) -> None:
        self._thread = threading.get_ident()

    def find_spec(self, name: str, path: object, target: object = None) -> None:
        if name in _UNUSED and threading.get_ident() == self._thread:
            raise ModuleNotFoundError(name=name)


def lightgbm() -> Any:
    """Imported on first use, since networks run without it."""
    with _lock:
        return _imported()


@functools.cache
def _imported() -> Any:
    if "lightgbm" in sys.modules:
        return importlib.import_module("lightgbm")
    sys.meta_path.insert(0, hider := _Hider())
    try:
        return importlib.import_module("lightgbm")
    except OSError as error:
        raise InputError(
            f"LightGBM does not load ({error}). Install OpenMP: libgomp1 on Debian, or libomp "
            "from Homebrew on macOS."
        ) from error
    finally:
        sys.meta_path.remove(hider)
        # This copy stays ours, so that a user's own import gets a whole one.
        for name in [name for name in list(sys.modules) if name.partition(".")[0] == "lightgbm"]:
            del sys.modules[name]
