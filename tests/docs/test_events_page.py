"""The commands of the page on events. Only the run's server and client are processes."""

import re
import runpy
import shlex

from support import ROOT, read_csv
from typer.testing import CliRunner

from securesplit.cli import app


def test_the_model_learns_from_earlier_orders_alone(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    page, printed = (ROOT / "docs/how-to/events.md").read_text(), ""
    (tmp_path / "job.yaml").write_text(re.search(r"```yaml\n(.*?)```", page, re.DOTALL)[1])
    for line in "".join(re.findall(r"```sh\n(.*?)```", page, re.DOTALL)).splitlines():
        program, *arguments = shlex.split(line)
        if program == "python":
            runpy.run_path(str(ROOT.joinpath(*arguments)))
        else:
            done = CliRunner().invoke(app, arguments, env={"COLUMNS": "120"})
            assert done.exit_code == 0, (done.output, done.exception)
            printed += done.output
    assert "amount, sum over 90 days" in printed
    answers = read_csv(tmp_path / "answers.csv")
    reasons = " ".join(row["reasons"] for row in answers)
    assert len(answers) == 600 and 'count of "return"' in reasons and "gift card" not in reasons
