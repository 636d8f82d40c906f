"""A program written against a release finds every name, flag, key and metric that it used."""

import json
import subprocess
import sys

import pytest
import surface
from surface import REQUIRED

import securesplit


def broken(then, now):
    """What a program written against `then` would trip over."""
    problems = [
        f"{fact}: was {value}, is {now.get(fact, 'gone')}"
        for fact, value in then.items()
        if fact not in now or value not in (now[fact], REQUIRED)
    ]
    return problems + [
        f"{fact}: newly required"
        for fact, value in now.items()
        if value == REQUIRED and fact not in then and _was_there(fact.split(" takes ")[0], then)
    ]


def _was_there(owner, then):
    return owner in then or any(fact.startswith(f"{owner} serves ") for fact in then)


@pytest.fixture(scope="module")
def then(released):
    command = [sys.executable, surface.__file__]
    return json.loads(subprocess.check_output(command, env=released, timeout=200))


def test_nothing_public_is_gone_or_changed(then):
    assert broken(then, json.loads(surface.surface())) == []


def test_every_name_of_the_package_is_part_of_the_surface():
    facts = dict(surface.python_names())
    assert [name for name in securesplit.__all__ if f"securesplit:{name}" not in facts] == []


@pytest.mark.parametrize(
    ("fact", "value"),
    [
        ("securesplit:run has in place 1", "folder"),
        ("securesplit:run takes folder", REQUIRED),
        ("securesplit client takes --connect-seconds", "60"),
        ("securesplit certs sign takes --why", REQUIRED),
        ("job vertical {}.model.embedding", 1),
        ("securesplit.defenses:DEFENSES quorum takes false_alarms", "0.01"),
        ("metric securesplit_faults", ["counter", "party", "kind"]),
        ("securesplit.v1.Hello.party", [9, 9, False, None]),
    ],
)
def test_a_break_of_each_kind_is_noticed(then, fact, value):
    (problem,) = broken(then, then | {fact: value})
    assert problem.startswith(fact)
