"""The page on own models, with its commands forked so that none imports PyTorch anew."""

import re
import runpy
import shlex

from support import ROOT, command, read_csv

from securesplit.server.training.result import read_result


def test_own_models_train_and_predict_from_beside_the_job(tmp_path, monkeypatch):
    page = (ROOT / "docs/how-to/own-models.md").read_text()
    code, job, script = (
        re.search(rf"```{kind}\n(.*?)```", page, re.DOTALL)[1] for kind in ("python", "yaml", "sh")
    )
    monkeypatch.chdir(tmp_path)
    (tmp_path / "my_models.py").write_text(code)
    (tmp_path / "job.yaml").write_text(job)
    (_, writer), *commands = map(shlex.split, script.splitlines())
    runpy.run_path(str(ROOT / writer), run_name="__main__")
    for _, *arguments in commands:
        done = command(*arguments)
        assert done.returncode == 0, done.stderr
    result = read_result(tmp_path / "runs" / "own")
    assert result["kind"] == "network" and result["auc"] > result["alone"]["auc"] + 0.03
    assert len(read_csv(tmp_path / "answers.csv")) == 20
