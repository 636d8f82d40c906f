"""Reading a job from YAML, with `--set` overrides and paths relative to the file."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import yaml

from securesplit.core.config.job import Job
from securesplit.core.config.model_names import anchored
from securesplit.core.config.sides import PartyConfig
from securesplit.core.errors import InputError

_MAX_BYTES = 2**20


class _Loader(yaml.SafeLoader):
    """Refuses a repeated key, and keeps `no`, `on` and `007` as the text they were written as."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    problem = f"the key '{key.value}' is given twice"
                    raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
                seen.add(key.value)
        return super().construct_mapping(node, deep)


def _text_unless_plain(loader: yaml.SafeLoader, node: yaml.ScalarNode) -> object:
    # YAML 1.1 would turn a label `no` into False and a column `010` into 8. Settings that are
    # numbers or switches are converted from text when they are validated.
    if node.value in ("true", "false"):
        return bool(node.value == "true")
    if node.value.isascii() and node.value.isdigit() and str(int(node.value)) == node.value:
        return int(node.value)
    return node.value


for _tag in ("bool", "int", "timestamp"):
    _Loader.add_constructor(f"tag:yaml.org,2002:{_tag}", _text_unless_plain)


def _parse_yaml(text: str | bytes, where: str) -> Any:
    try:
        return yaml.load(text, _Loader)
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        raise InputError(f"{where} is not valid YAML: {error}") from error


def parse_settings(settings: Iterable[str], option: str = "--set") -> dict[str, Any]:
    """`["a.b=1"]` as `{"a.b": 1}`; each value is YAML."""
    parsed = {}
    for setting in settings:
        key, equals, value = setting.partition("=")
        if not (key and equals):
            raise InputError(f"{option} {setting} lacks a key or a value. Write KEY=VALUE.")
        parsed[key.strip()] = _parse_yaml(value, f"{option} {setting}")
    return parsed


def with_settings(values: Any, settings: Mapping[str, Any]) -> Any:
    """A copy of `values` with each dotted key set; a number picks an item of a list."""
    for key, value in settings.items():
        values = _with_setting(values, key.split("."), value, key)
    return values


def _with_setting(holder: Any, path: list[str], value: Any, key: str) -> Any:
    if not path:
        return value
    first, rest = path[0], path[1:]
    if isinstance(holder, list | tuple) and first.isdecimal() and int(first) < len(holder):
        items = list(holder)
        item = items[int(first)]
        item = {"name": item} if rest and isinstance(item, str) else item
        items[int(first)] = _with_setting(item, rest, value, key)
        return items
    if holder is not None and not isinstance(holder, Mapping):
        raise InputError(f"Cannot set '{key}': there is no '{first}' in {holder!r}.")
    group = dict(holder or {})
    return group | {first: _with_setting(group.get(first), rest, value, key)}


def load_job(
    source: Path | str | Mapping[str, Any], overrides: Mapping[str, Any] = {}, folder: Path = Path()
) -> Job:
    """A job from a file, or from a mapping whose paths are relative to `folder`."""
    if isinstance(source, Mapping):
        values, where = source, "The job"
    else:
        path = Path(source)
        values, where, folder = (
            read_yaml(path, "job", "'labels' and 'parties'"),
            str(path),
            path.parent,
        )
    job = Job.parse(with_settings(values, overrides), where)
    if job.labels and not job.labels.located:
        raise InputError(f"{where}: 'labels.path' is missing. Add it, or 'database' and 'query'.")
    if job.model.own_top:
        job = job.updated("model", top=anchored(job.model.own_top, folder))
    return job.model_copy(
        update={
            "labels": job.labels and job.labels.anchored(folder, "labels.data"),
            "parties": {
                name: party.anchored(folder, f"parties.{name}.data")
                for name, party in job.parties.items()
            },
            "dataset": _anchored(job.dataset, "root", folder),
        }
    )


def load_party(
    path: Path | None, flags: Mapping[str, Any], where: str = "The client's flags"
) -> PartyConfig:
    """A deployed party's keys: those in its own file, overridden by its flags. It names no
    column as a reason unless it says so."""
    values = {"id": "id", "reasons": False}
    if path:
        own = {**values, **read_yaml(path, "party", "the keys that a party has in a job")}
        party = PartyConfig.parse(own, str(path)).anchored(path.parent, "data")
        # A flag for a file replaces a database, and the other way round.
        replaced = (
            party.LOCATION
            if {"path", "data"} & {*flags}
            else {"path"}
            if "database" in flags
            else None
        )
        values = party.model_dump(exclude_unset=True, exclude=replaced)
    party = PartyConfig.parse(with_settings(values, flags), where)
    return party.model_copy(update={"model": anchored(party.model)}) if party.model else party


def _anchored(group: Any, key: str, folder: Path) -> Any:
    if group is None or getattr(group, key) is None:
        return group
    return group.model_copy(update={key: (folder / getattr(group, key).expanduser()).absolute()})


def read_yaml(path: Path, kind: str, keys: str) -> Mapping[str, Any]:
    try:
        with path.open("rb") as file:
            text = file.read(_MAX_BYTES + 1)
    except OSError as error:
        raise InputError(
            f"Cannot read the {kind} {path}: {error.strerror}. Check the path."
        ) from error
    values = _parse_yaml(text, str(path)) if len(text) <= _MAX_BYTES else None
    if not isinstance(values, dict):
        raise InputError(f"{path} is no {kind} file. Give a YAML file, under 1 MiB, with {keys}.")
    return values
