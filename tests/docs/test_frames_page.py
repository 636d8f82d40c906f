"""docs/how-to/frames.md, word for word."""

import re
import runpy

from support import ROOT


def test_the_page_trains_on_frames_and_answers_with_one(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    runpy.run_path(ROOT / "examples/lender/write_tables.py", run_name="__main__")
    page, names = (ROOT / "docs/how-to/frames.md").read_text(), {}
    exec("".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), names)
    assert names["result"]["auc"] > 0.65
    answers = names["answers"]
    assert sorted(answers["id"]) == sorted(names["new"]["telco"]["customer"])
    assert answers["p_yes"].between(0, 1).all() and answers["p_yes"].nunique() > 10
