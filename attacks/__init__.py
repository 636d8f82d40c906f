"""Malicious behaviours for a client."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from securesplit.attacks.base import Attack
from securesplit.attacks.known_labels import read_known_labels
from securesplit.core.registry import Registry

__all__ = ["ATTACKS", "Attack", "build_attack"]

ATTACKS = Registry(
    "attack",
    Attack,
    {
        "villain": "securesplit.attacks.triggers:Villain",
        "fu": "securesplit.attacks.triggers:Fu",
        "he": "securesplit.attacks.triggers:He",
        "frame": "securesplit.attacks.framing:Frame",
        "pgd": "securesplit.attacks.surrogate:SurrogatePgd",
        "flip": "securesplit.attacks.lies:Flip",
        "plausible": "securesplit.attacks.lies:Plausible",
        "withhold": "securesplit.attacks.lies:Withhold",
        "passive": "securesplit.attacks.passive:Passive",
        "white-box": "securesplit.attacks.lies:WhiteBox",
        "nan": "securesplit.attacks.hostile:NotANumber",
        "wrong-shape": "securesplit.attacks.hostile:WrongShape",
        "oversize": "securesplit.attacks.hostile:Oversize",
        "endless-tensor": "securesplit.attacks.hostile:EndlessTensor",
        "flood": "securesplit.attacks.hostile:Flood",
        "stall": "securesplit.attacks.hostile:Stall",
        "slow-drip": "securesplit.attacks.hostile:SlowDrip",
        "replay": "securesplit.attacks.hostile:Replay",
        "impersonation": "securesplit.attacks.hostile:Impersonation",
        "reconnect-storm": "securesplit.attacks.hostile:ReconnectStorm",
    },
    {
        "badvfl": "securesplit.attacks.badvfl:BadVfl",
        "adaptive": "securesplit.attacks.adaptive:Adaptive",
        "lfba": "securesplit.attacks.patches:Lfba",
        "tecb": "securesplit.attacks.tecb:Tecb",
        "data": "securesplit.attacks.poisoning:Poisoning",
        "weight": "securesplit.attacks.poisoning:Poisoning",
        "smashed": "securesplit.attacks.poisoning:Poisoning",
        "label": "securesplit.attacks.poisoning:Poisoning",
        "combined": "securesplit.attacks.poisoning:Combined",
        "pixel-backdoor": "securesplit.attacks.pixel_backdoor:PixelBackdoor",
    },
)


def build_attack(
    name: str, options: Mapping[str, Any], known_labels: Path | None, mode: str = "vertical"
) -> Attack:
    """The attack called `name`, ready to be given to a client, or an InputError."""
    kind = ATTACKS.find(name, mode)
    checked = kind.options_type.parse(options, f"attack '{name}'")
    return kind(name, checked, read_known_labels(known_labels) if known_labels else {})
