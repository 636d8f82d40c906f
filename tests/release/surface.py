"""Prints the public surface of whichever SecureSplit it imports, as one JSON object of facts."""

import dataclasses
import enum
import inspect
import json
import pkgutil
from collections.abc import Mapping

import pydantic
import typer.main
from prometheus_client.metrics import MetricWrapperBase

import securesplit

NAMES = """
    securesplit:run securesplit:predict securesplit:Client securesplit:SecureSplitError
    securesplit:InputError securesplit:RunError securesplit.cli:main
    securesplit.defenses:Defense securesplit.defenses:Batch securesplit.defenses:Verdict
    securesplit.defenses:Setup securesplit.defenses:Round securesplit.defenses:DEFENSES.find
    securesplit.attacks:Attack securesplit.attacks:ATTACKS.find securesplit.attacks:build_attack
    securesplit.attacks.backdoor:Backdoor securesplit.attacks.liar:Liar
    securesplit.attacks.insider:Insider securesplit.core.options:Options
    securesplit.core.seeds:generator securesplit.core.models:TopModel
    securesplit.core.storage:State securesplit.core.predictions:Prediction
    securesplit.client.hook:Hook securesplit.client.hook:Seat
    securesplit.lab.chaos_tripwire:Tripwire
""".split()  # noqa: SIM905
# Those that the oldest pinned release lacks.
NAMES += [f"securesplit:{name}" for name in ("Party",) if name in securesplit.__all__]
REQUIRED = "(required)"
_PARTIES = {"parties": {"p": {"path": "p.csv", "id": "id"}}}
JOBS = {
    "vertical": {"labels": {"path": "l.csv", "id": "id", "column": "y"}, **_PARTIES},
    "splitfed": {"mode": "splitfed", **_PARTIES},
    "u-shaped": {"mode": "u-shaped", **_PARTIES},
    "dataset": {"dataset": {"name": "digits"}, "attack": {"name": "nan", "parties": ["p0"]}},
}


def parameters(name, function):
    for place, one in enumerate(inspect.signature(function).parameters.values()):
        if one.kind not in (one.VAR_POSITIONAL, one.VAR_KEYWORD):
            default = REQUIRED if one.default is one.empty else repr(one.default)
            yield f"{name} takes {one.name}", default
            if one.kind is not one.KEYWORD_ONLY:
                yield f"{name} has in place {place}", one.name


def python_names():
    for name in NAMES:
        found = pkgutil.resolve_name(name)
        yield name, True
        if inspect.isroutine(found):
            yield from parameters(name, found)
        ours = [one for one in getattr(found, "__mro__", ()) if "securesplit" in one.__module__]
        for kind in reversed(ours):
            yield f"{name} is a {kind.__name__}", True
            for member, value in vars(kind).items():
                if member == "__init__" or not member.startswith("_"):
                    yield f"{name}.{member}", True
                    if inspect.isroutine(getattr(value, "__func__", value)):
                        yield from parameters(f"{name}.{member}", getattr(found, member))
        if dataclasses.is_dataclass(found):
            yield from ((f"{name}.{one.name}", True) for one in dataclasses.fields(found))


def commands(name, command):
    yield name, True
    arguments = [one for one in command.params if one.param_type_name == "argument"]
    for one in command.params:
        for flag in [f"argument {arguments.index(one)}"] if one in arguments else one.opts:
            yield f"{name} takes {flag}", REQUIRED if one.required else str(one.default)
            for choice in type(one.default) if isinstance(one.default, enum.Enum) else ():
                yield f"{name} {flag} may be {choice}", True
    for word, inner in getattr(command, "commands", {}).items():
        yield from commands(f"{name} {word}", inner)


def flattened(name, value):
    if not isinstance(value, Mapping):
        yield name, value
        return
    for key, inner in value.items():
        yield from flattened(f"{name}.{key}", inner)


def jobs():
    job = pkgutil.resolve_name("securesplit.api:load_job")
    for name, values in JOBS.items():
        for given in ({}, {"format": 1}):
            yield from flattened(f"job {name} {given}", job(values | given).model_dump(mode="json"))


def plug_ins():
    for name in ("securesplit.defenses:DEFENSES", "securesplit.attacks:ATTACKS"):
        registry = pkgutil.resolve_name(name)
        for word in registry._built_in:
            kind = registry.find(word)
            yield from ((f"{name} {word} serves {mode}", True) for mode in kind.modes)
            for key, field in kind.options_type.model_fields.items():
                default = REQUIRED if field.is_required() else repr(field.default)
                fact = f"{name} {word} takes {key}"
                # Options within an option may grow too, so each is a fact of its own.
                if isinstance(field.default, pydantic.BaseModel):
                    yield from ((f"{fact}.{part}", repr(value)) for part, value in field.default)
                else:
                    yield fact, default


def metrics():
    for one in vars(pkgutil.resolve_name("securesplit.server.metrics")).values():
        if isinstance(one, MetricWrapperBase):
            yield f"metric {one._name}", [one._type, *one._labelnames]


def wire(messages):
    for message in messages:
        for field in message.fields:
            held = field.message_type or field.enum_type
            yield field.full_name, [field.number, field.type, field.is_repeated, held and held.name]
        for kind in message.enum_types:
            yield from ((f"{kind.full_name}.{one.name}", one.number) for one in kind.values)
        yield from wire(message.nested_types)


def surface():
    app = typer.main.get_command(pkgutil.resolve_name("securesplit.cli:app"))
    schema = pkgutil.resolve_name("securesplit.proto.wire_pb2:DESCRIPTOR")
    calls = [method for one in schema.services_by_name.values() for method in one.methods]
    return json.dumps(
        dict(
            [
                *python_names(),
                *commands("securesplit", app),
                *jobs(),
                *plug_ins(),
                *metrics(),
                *wire(schema.message_types_by_name.values()),
                *((one.full_name, [one.input_type.name, one.output_type.name]) for one in calls),
            ]
        )
    )


if __name__ == "__main__":
    print(surface())
