"""Where one side's rows are, and how they become one row an id."""

import re
from pathlib import Path
from typing import Annotated, Any, ClassVar, Self
from urllib.parse import unquote

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    PlainValidator,
    field_validator,
    model_validator,
)

from securesplit.core import limits
from securesplit.core.config.read_options import ReadOptions, Words
from securesplit.core.errors import InputError
from securesplit.core.frames import Frame
from securesplit.core.ids.rules import checked_rules
from securesplit.core.options import Options

_SQLITE, _POSTGRES = "sqlite:///", "postgresql://"


def _as_frame(value: Any) -> Frame | None:
    if isinstance(value, str | Path):
        raise ValueError("it takes a data frame, in Python. For a file, set 'path'.")
    if value is None or isinstance(value, Frame):
        return value
    try:
        return Frame.of(value)
    except InputError as error:
        raise ValueError(str(error)) from error


def _one_name_or_several(value: Any) -> Any:
    if not isinstance(value, list | tuple):
        return value
    if not 0 < len(value) <= limits.ID_PARTS:
        raise ValueError(
            f"an id has 1 to {limits.ID_PARTS} columns. List those that identify a row."
        )
    return value[0] if len(value) == 1 else value


IdColumns = Annotated[str | tuple[str, ...], BeforeValidator(_one_name_or_several)]
Rules = Annotated[Words, AfterValidator(checked_rules)]


def id_names(given: IdColumns) -> tuple[str, ...]:
    """Text may name several columns with commas between them, as a flag does."""
    return tuple(name.strip() for name in given.split(",")) if isinstance(given, str) else given


class TableConfig(Options):
    """The keys that the labels and a party share. They stay with the side that owns the table."""

    LOCATION: ClassVar[set[str]] = {
        *("path", "data", "database", "query"),
        *("query_seconds", "password_env", "password_file"),
    }

    path: Path | None = None
    data: Annotated[Frame | None, PlainValidator(_as_frame)] = Field(None, exclude=True)
    database: str | None = None
    query: str | None = None
    query_seconds: float = Field(600, gt=0, le=limits.SECONDS)
    password_env: str | None = Field(None, pattern=r"^[A-Za-z_][A-Za-z0-9_]*$")
    password_file: Path | None = None
    id: IdColumns | None = None
    normalize: Rules = ()
    read: ReadOptions = ReadOptions()
    text: Words = ()
    match_cache: Path | None = None

    @field_validator("database")
    @classmethod
    def _plain_address(cls, given: str | None) -> str | None:
        """No message quotes it. It is stored with the job, and so must hold no secret."""
        if given is None:
            return None
        if re.search(r"(?is)://.*:.*@|(password|pwd|secret)\s*=", unquote(given)):
            raise ValueError(
                "it holds a password, which would be stored with the job. Take that out, and name "
                "an environment variable in password_env or a file in password_file."
            )
        # As SQLAlchemy and Heroku write it, too.
        address = re.sub(r"^postgres(ql)?(\+\w+)?://", _POSTGRES, given.strip())
        if address.startswith((_POSTGRES, _SQLITE)):
            return address
        if not address or re.search("://|=|@", address):
            raise ValueError(f"write it as {_POSTGRES}USER@HOST:PORT/NAME or {_SQLITE}FILE.")
        return _SQLITE + address

    @model_validator(mode="after")
    def _one_location(self) -> Self:
        if len(given := [key for key in ("path", "database", "data") if getattr(self, key)]) > 1:
            raise ValueError(f"'{given[0]}' and '{given[1]}' both name the rows. Keep one.")
        for key in ("query", "password_env", "password_file"):
            if getattr(self, key) and given and not self.database:
                raise ValueError(f"'{key}' goes with 'database', not '{given[0]}'. Remove it.")
        if self.password_env and self.password_file:
            raise ValueError("password_env and password_file are both set. Keep one.")
        return self

    def __str__(self) -> str:
        """What messages call it."""
        if self.database:
            return str(self.sqlite_file or re.sub(r"(?<=://)[^/]*@|\?.*", "", self.database))
        return self.data.name if self.data else str(self.path)

    @property
    def located(self) -> bool:
        return bool(self.path or self.database or self.data)

    @property
    def keys_file(self) -> Path | None:
        """A file of a party's keys, which stands for the table that they name."""
        return self.path if self.path and self.path.suffix in (".yaml", ".yml") else None

    @property
    def may_dial(self) -> bool:
        return bool(self.keys_file or (self.database and not self.sqlite_file))

    @property
    def sqlite_file(self) -> Path | None:
        is_sqlite = self.database and self.database.startswith(_SQLITE)
        return Path(str(self.database).removeprefix(_SQLITE)) if is_sqlite else None

    def anchored(self, folder: Path, name: str) -> Self:
        """With its files taken to be relative to `folder`, and a frame called `name`."""

        def absolute(path: Path) -> Path:
            return (folder / path.expanduser()).absolute()

        files = {key: getattr(self, key) for key in ("path", "password_file", "match_cache")}
        update: dict[str, Any] = {key: absolute(one) for key, one in files.items() if one}
        if self.sqlite_file:
            update["database"] = f"{_SQLITE}{absolute(self.sqlite_file)}"
        if self.data:
            update["data"] = Frame.of(self.data, name)
        return self.model_copy(update=update)

    def at(self, rows: "Path | TableConfig") -> Self:
        """Other rows, read in the same way."""
        other = TableConfig(path=rows) if isinstance(rows, Path) else rows
        return self.model_copy(update={key: getattr(other, key) for key in self.LOCATION})

    def cache_for(self, side: str) -> Path | None:
        """A folder for each side, so that those of one local run can share `match_cache`."""
        return self.match_cache and self.match_cache / side

    def reading(self) -> dict[str, Any]:
        """The keys that hold for new rows too, wherever those are."""
        keys = TableConfig.model_fields.keys() - self.LOCATION - {"match_cache"}
        return self.model_dump(mode="json", include=keys, exclude_defaults=True)
