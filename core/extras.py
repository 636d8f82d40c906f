"""Importing what only an extra installs."""

import importlib
from typing import Any

from securesplit.core.errors import InputError


def optional(module: str, extra: str, purpose: str) -> Any:
    """The module, or an error with the command that installs it. `purpose` opens that sentence."""
    try:
        return importlib.import_module(module)
    except (ImportError, RuntimeError) as error:
        cause = str(error).partition("\n")[0]
        raise InputError(
            f"{purpose} needs {module}, which does not import ({cause}). Install SecureSplit "
            f"with its '{extra}' extra: pip install 'securesplit[{extra}]'"
        ) from error
