"""The record that a splitfed or U-shaped attacker keeps. It is read for scoring alone."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

from torch import Tensor

from securesplit.core.errors import InputError
from securesplit.core.storage import load_state, save_state

FILE = "outcome.safetensors"
_KIND = "attacker's outcome"


@dataclass(frozen=True)
class Outcome:
    run_id: str
    party: str
    attack: str
    target: str | None
    poisoned: Tensor
    """For each of its training rows, by the number that the server knows it by."""
    poisoned_sent: int
    tried: int
    """Its test rows that carried the trigger; 0 where there is none."""
    hits: int
    """Those of them that the finished model answered with the target."""
    hits_without: int

    def save(self, folder: Path) -> None:
        save_state(folder / FILE, _KIND, vars(self))

    @classmethod
    def load(cls, folder: Path) -> Self:
        try:
            return cls(**load_state(folder / FILE, _KIND))
        except TypeError as error:
            raise InputError(f"{folder / FILE} is damaged ({error}). Restore it.") from error
