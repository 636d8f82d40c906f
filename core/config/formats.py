"""The defaults that differ between job formats, modes and kinds of model.

A format keeps its defaults for good, so better ones come under the next. Defaults are written
into the job before it is checked, and a stored job therefore never depends on this file.
"""

from collections.abc import Mapping
from typing import Any

NEWEST = 2
PIXELS_SUFFIX = ".safetensors"
FILTER_READING = {"metric": "whitened", "polynomial": "centred", "degree": 2}
_DEFENSES = {"splitfed": ("tofd", "median"), "u-shaped": ("safesplit",)}
_RULES = ("threshold", "rate", "costs")


def with_defaults(job: Mapping[str, Any]) -> dict[str, Any]:
    """Whatever is malformed is left as it is, for the job's own checks to name."""
    second = str(job.get("format")) == "2"
    values = _with_filter_reading(job) if second else dict(job)
    if (mode := str(job.get("mode"))) in _DEFENSES:
        return {"defenses": _DEFENSES[mode], **values}

    def default(group: str, key: str, value: Any) -> Any:
        if isinstance(given := values.get(group, {}), Mapping):
            values[group] = {key: value, **given}
            return values[group][key]
        return getattr(given, key, value)

    benchmark = bool(job.get("dataset"))
    images = any(one.get("images") for one in _parties(job))
    pixels = any(str(one.get("path")).endswith(PIXELS_SUFFIX) for one in _parties(job))
    tables = not (benchmark or images or pixels)
    built_in = not _has_own_model(job)
    kind = default("model", "kind", "scores" if second and tables and built_in else "network")
    if images and kind == "network":
        default("model", "architecture", "patches")
    # A score model hands its labels over, so it is never left without privacy by default.
    private = (second or kind == "scores") and not benchmark
    epsilon = default("privacy", "label_epsilon", "auto" if private else None)
    default("train", "stratify", epsilon is None and (benchmark or not second))
    if kind == "scores":
        # Cross-fitting holds every training row out once, so fewer need be set aside.
        default("train", "validation_fraction", 0.05)
    if second and job.get("labels"):
        default("labels", "task", "auto")
    decision = job.get("decision", {})
    if second and isinstance(decision, Mapping) and not decision.keys() & {*_RULES}:
        default("decision", "threshold", "auto")
    if second or kind == "scores" or epsilon is not None:
        values.setdefault("defenses", ("quorum",))
    return values


def _with_filter_reading(job: Mapping[str, Any]) -> dict[str, Any]:
    """For the SecureSplit filter, and for the adaptive attack's own copy of it."""

    def read(defense: Any) -> Any:
        given = {"name": defense} if isinstance(defense, str) else defense
        is_filter = isinstance(given, Mapping) and given.get("name") == "securesplit"
        return {**FILTER_READING, **given} if is_filter else defense

    values, attack = dict(job), job.get("attack")
    if isinstance(job.get("defenses"), list | tuple):
        values["defenses"] = [*map(read, job["defenses"])]
    is_adaptive = isinstance(attack, Mapping) and attack.get("name") == "adaptive"
    if is_adaptive and isinstance(known := job["attack"].get("filter", {}), Mapping):
        values["attack"] = {**job["attack"], "filter": {**FILTER_READING, **known}}
    return values


def _parties(job: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    parties = given.values() if isinstance(given := job.get("parties"), Mapping) else ()
    return [one for one in parties if isinstance(one, Mapping)]


def _has_own_model(job: Mapping[str, Any]) -> bool:
    own_top = isinstance(model := job.get("model"), Mapping) and isinstance(model.get("top"), str)
    return own_top or any(one.get("model") for one in _parties(job))
