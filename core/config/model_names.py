"""Naming a model of one's own as `module:function`, and the rule for importing it.

Importing runs code, so it takes a name that this user has given in a job, a flag or a call. A run's
folder stores the name too, but may have come from anyone. Its name is followed only if this user
has given the very same one before, of which a file in their home directory is the record.
"""

import contextlib
import functools
import hashlib
import importlib.util
import logging
import os
import sys
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Annotated, Any

from pydantic import BeforeValidator

from securesplit.core.errors import InputError, SecureSplitError
from securesplit.core.files import write_atomically

log = logging.getLogger(__name__)

_SHOWN_FRAMES = 3
_LIBRARIES = ("securesplit", "torch", "importlib", "contextlib")
# For a user whose home cannot be written to.
_trusted_here: set[str] = set()
_imported_files: set[Path] = set()


@dataclass(frozen=True)
class Builder:
    """`build(inputs, outputs)` gives a module, or a module and its optimizer."""

    name: str
    build: Callable[[Any, int], Any]


# A model as a user gives it: its name, or from Python the function itself.
Given = str | Builder | None


def _parts(name: str) -> tuple[str, str, str]:
    """The folder, which may be empty, the module and the function."""
    where, _, function = name.rpartition(":")
    folder, module = os.path.split(where.removesuffix(".py"))
    return folder, module, function


def checked_name(name: Any) -> str:
    words = ".".join(_parts(name)[1:]).split(".") if isinstance(name, str) else [""]
    if not all(word.isidentifier() for word in words):
        raise ValueError(
            "name the function that builds the model as 'module:function', such as "
            "'my_models:build' for a file my_models.py."
        )
    return str(name)


ModelName = Annotated[str, BeforeValidator(checked_name)]


def bare(name: str) -> str:
    """Without the folder, which differs between machines."""
    return ":".join(_parts(name)[1:]) if name else ""


def anchored(name: str, beside: Path = Path()) -> str:
    """With its module's folder in front, so that another process finds the same file."""
    folder, module, _ = _parts(name)
    if folder:
        return str((beside / Path(folder).expanduser()).resolve() / bare(name))
    places = (Path(place).resolve() for place in (str(beside), *sys.path, *_installed(module)))
    return next((str(one / bare(name)) for one in places if _file(one, module)), name)


def _installed(module: str) -> list[str]:
    """The folder of a package that is installed as editable, which sys.path may lack."""
    with contextlib.suppress(ValueError):  # As for a notebook's __main__.
        spec = importlib.util.find_spec(module.partition(".")[0])
        return [str(Path(one).parent) for one in (spec and spec.submodule_search_locations) or ()]
    return []


def from_flag(name: str) -> str:
    try:
        return anchored(checked_name(name))
    except ValueError as error:
        raise InputError(f"Cannot use the model {name!r}: {error}") from error


def _file(folder: Path, module: str) -> Path | None:
    stem = folder.joinpath(*module.split("."))
    return next(filter(os.path.isfile, [stem.with_suffix(".py"), stem / "__init__.py"]), None)


def _record(name: str) -> Path:
    state = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")  # noqa: PTH111
    digest = hashlib.sha256(name.encode(errors="backslashreplace")).hexdigest()
    return Path(state, "securesplit", "trusted-models", digest)


def trust(name: str) -> None:
    """Only for a name that the user has given."""
    if not _is_trusted(name) and _parts(name)[0]:
        with contextlib.suppress(SecureSplitError):
            write_atomically(_record(name), os.fsencode(name))
    _trusted_here.add(name)


def _is_trusted(name: str) -> bool:
    # Without a folder, a name could mean another file at each use.
    recorded = bool(_parts(name)[0]) and os.path.isfile(_record(name))  # noqa: PTH113
    return name in _trusted_here or recorded


def named_builder(name: str | Builder) -> Builder:
    """Import what the user has named."""
    if isinstance(name, Builder):
        return name
    folder, module, function = _parts(name)
    file = _file(Path(folder), module) if folder else None
    with running(name, "as it was imported"):
        try:
            found: Any = _imported(folder, module, file and file.stat().st_mtime_ns)
        except ModuleNotFoundError as error:
            if not f"{module}.".startswith(f"{error.name}."):
                raise
            raise InputError(
                f"There is no module '{module}' for the model '{bare(name)}'. Put {module}.py in "
                f"{folder or 'the folder of the job or config file (for a flag, the current one)'}"
                ", or install its package."
            ) from error
        for step in function.split("."):
            found = getattr(found, step, None)
    if not callable(found):
        raise InputError(
            f"{file or module} has no function '{function}'. Define {function}(inputs, outputs) "
            "there, which returns a torch.nn.Module."
        )
    trust(name)
    return Builder(name, found)


def stored_builder(stored: str, given: Given, how: str) -> Builder:
    """For a model that a folder holds. `how` is the setting by which a user names it."""
    if isinstance(given, Builder):
        return given
    # Of the models that one process serves, each may have been built by other code.
    chosen = stored if _is_trusted(stored) and bare(given or "") != bare(stored) else given
    if not chosen:
        raise InputError(
            f"This model was built by {bare(stored)[:200]!r}, and a stored folder may not choose "
            f"the code that runs here. If you trust that code, name it yourself with {how}."
        )
    if given and bare(given) != bare(stored):
        names = (bare(stored)[:200], bare(given), bare(chosen))
        log.warning("The model was built by %r, and you named %r. Using %r.", *names)
    return named_builder(chosen)


@functools.cache
def _imported(folder: str, module: str, _changed: int | None) -> ModuleType:
    """Two parties of one process may each have a my_models.py, and a notebook may edit one."""
    importlib.invalidate_caches()
    if not folder:
        return importlib.import_module(module)
    if not (file := _file(Path(folder), module)):
        raise ModuleNotFoundError(name=module)
    there = getattr(sys.modules.get(module), "__file__", None)
    if there and Path(there).resolve() == file.resolve() and file not in _imported_files:
        return sys.modules[module]
    package = module.partition(".")[0]
    alike = [name for name in sys.modules if name.partition(".")[0] == package]
    places = getattr(sys.modules.get(package), "__path__", ())
    from_here = any(Path(place).resolve() == Path(folder, package).resolve() for place in places)
    hidden = {name: sys.modules.pop(name) for name in alike if name == module or not from_here}
    sys.path.insert(0, folder)
    try:
        _imported_files.add(file)
        return importlib.import_module(module)
    finally:
        sys.modules.update(hidden)
        # It stays last, for the imports that the module makes later.
        sys.path.remove(folder)
        sys.path += [folder] * (folder not in sys.path)


@contextlib.contextmanager
def running(name: str, when: str) -> Iterator[None]:
    """Around the user's code: an exception gets the lines of theirs that led to it."""
    try:
        yield
    except SecureSplitError:
        raise
    except (Exception, SystemExit) as error:
        theirs = [
            (frame, line)
            for frame, line in traceback.walk_tb(error.__traceback__)
            if str(frame.f_globals.get("__name__")).partition(".")[0] not in _LIBRARIES
        ]
        shown = (
            theirs if len(theirs) <= _SHOWN_FRAMES else [theirs[0], *theirs[1 - _SHOWN_FRAMES :]]
        )
        lines = traceback.StackSummary.extract(shown).format()
        cause = "".join([*lines, *traceback.format_exception_only(error)]).rstrip()
        raise InputError(f"The model '{bare(name)}' failed {when}:\n{cause}") from error
