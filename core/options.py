"""Settings that are checked as a whole, with every problem reported at once."""

import difflib
from collections.abc import Iterable, Mapping
from typing import Any, Self, get_args

from pydantic import BaseModel, ConfigDict, ValidationError

from securesplit.core.errors import InputError


class Options(BaseModel):
    """Base of every group of settings: frozen, and strict about unknown keys."""

    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        coerce_numbers_to_str=True,
        allow_inf_nan=False,
        # A traceback would show them, and one may hold a password.
        hide_input_in_errors=True,
    )

    @classmethod
    def parse(cls, values: Mapping[str, Any], where: str) -> Self:
        """Validate `values`, or raise an InputError whose lines start with `where`."""
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            problems = [_describe(cls, problem) for problem in error.errors()]
            raise InputError("\n".join(f"{where}: {line}" for line in problems)) from error


def suggest(wrong: str, choices: Iterable[str]) -> str:
    """A sentence that offers the nearest choice, or else all of them."""
    names = list(choices)
    nearest = difflib.get_close_matches(wrong, names, n=1)
    if nearest:
        return f"Did you mean '{nearest[0]}'?"
    return f"Choose from: {', '.join(names)}." if names else "Remove it."


def _describe(model: type[BaseModel], problem: Mapping[str, Any]) -> str:
    path = [str(part) for part in problem["loc"]]
    key = ".".join(path)
    if problem["type"] == "extra_forbidden":
        return f"unknown key '{key}'. {suggest(path[-1], _keys_at(model, path[:-1]))}"
    if problem["type"] == "missing":
        return f"'{key}' is missing. Add it."
    message = problem["msg"].removeprefix("Value error, ")
    return f"'{key}': {message}" if key else str(message)


def _keys_at(model: type[BaseModel], path: list[str]) -> list[str]:
    for part in path:
        if field := model.model_fields.get(part):
            inner: tuple[Any, ...] = (field.annotation, *get_args(field.annotation))
            models = [kind for kind in inner if hasattr(kind, "model_fields")]
            model = models[0] if models else model
    return list(model.model_fields)
