"""Split learning between organisations that do not trust each other.

This folder holds the public names, the commands and what they print.

result = securesplit.run("job.yaml", out="runs/first")
rows = securesplit.predict("runs/first", {"bank": "new/bank.csv", "telco": "new/telco.csv"})
"""

import importlib
from typing import TYPE_CHECKING, Any

from securesplit.core.errors import InputError, RunError, SecureSplitError

if TYPE_CHECKING:
    from securesplit.api import predict, run
    from securesplit.client.prediction_client import Client
    from securesplit.party import Party

__all__ = ["Client", "InputError", "Party", "RunError", "SecureSplitError", "predict", "run"]

_HOMES = {"run": "api", "predict": "api", "Client": "client.prediction_client", "Party": "party"}


def __getattr__(name: str) -> Any:
    # Imported on first use, so that `--help` and the honest images need neither torch nor lab.
    if name not in _HOMES:
        raise AttributeError(f"module 'securesplit' has no attribute '{name}'")
    return getattr(importlib.import_module(f"securesplit.{_HOMES[name]}"), name)
