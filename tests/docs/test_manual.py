"""The commands of the README and the tutorial, word for word."""

import os
import re
import shlex
import subprocess
import sys

import pytest
from support import MAKE, ROOT, read_csv

# The README's other blocks: test_packaging.py runs `make demo`, `make test` runs this file, and
# tests/compose runs `docker compose up`.
RUN_ELSEWHERE = ("make demo", "docker compose")


def follow(page, folder):
    """Save each YAML block as job.yaml, run each shell block, and return what they print."""
    (folder / ".venv").symlink_to(sys.prefix)
    (folder / "examples").symlink_to(ROOT / "examples")
    script = f'make() {{ command {shlex.join(MAKE)} --silent -C {shlex.quote(str(ROOT))} "$@"; }}\n'
    for kind, text in re.findall(r"```(sh|yaml)\n(.*?)```", page, re.DOTALL):
        if kind == "yaml":
            script += f"printf %s {shlex.quote(text)} >job.yaml\n"
        elif not text.startswith(RUN_ELSEWHERE):
            script += text
    done = subprocess.run(
        ["bash", "-ec", script],
        cwd=folder,
        env=os.environ | {"COLUMNS": "100"},
        capture_output=True,
        text=True,
        timeout=500,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def words(text):
    return " ".join(text.replace("─", "").split())


@pytest.fixture(autouse=True)
def _in_a_venv():
    if not os.path.exists(f"{sys.prefix}/bin/activate"):  # noqa: PTH110
        pytest.skip("the pages activate a virtual environment")


def test_the_readme_gets_from_tables_to_predictions_in_three_commands(tmp_path):
    writer = ROOT / "examples" / "lender" / "write_tables.py"
    subprocess.run([sys.executable, writer], cwd=tmp_path, check=True, timeout=60)
    page = (ROOT / "README.md").read_text()
    (block,) = re.findall(r"```sh\n(make install.*?)```", page, re.DOTALL)
    assert len(block.replace("\\\n", "").splitlines()) == 3
    follow(page, tmp_path)
    answers = read_csv(tmp_path / "answers.csv")
    assert len(answers) == 20 and {row["prediction"] for row in answers} == {"yes", "no"}


def test_the_tutorial_prints_what_it_shows(tmp_path):
    page = (ROOT / "docs/tutorial/tutorial.md").read_text()
    printed = words(follow(page, tmp_path))
    # What `check` prints does not depend on the processor, unlike a model's figures.
    assert words(re.search(r"```\n( Column .*?)```", page, re.DOTALL)[1]) in printed
    assert "The partners make the model clearly better" in printed
    assert "telco cheated" in printed
    assert len(read_csv(tmp_path / "lender" / "answers.csv")) == 20
