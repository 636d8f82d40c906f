"""An audit's findings as people get them: a JSON file, a page beside it, and a few lines."""

from pathlib import Path
from typing import Any

import jinja2

from securesplit.core.files import write_atomically, write_json
from securesplit.core.tables.table import listing
from securesplit.core.text import printable

_BANDS = ((0.8, "Disclosed"), (0.3, "Partly disclosed"), (0, "Little disclosed"))


def band(figure: float) -> str:
    return next((words for least, words in _BANDS if figure > least), _BANDS[-1][1])


def verdict(findings: dict[str, Any]) -> str:
    figures = findings["columns"]
    if over := [name for name, cap in findings["caps"].items() if figures[name] > cap]:
        return f"On these rows, the cap is exceeded for {listing(over)}."
    if not figures:
        return "The model learns from text alone, whose exposure cannot be measured."
    whole, part = (sum(one > least for one in figures.values()) for least, _ in _BANDS[:2])
    can = "At worst, the operator could" if findings["estimate"] else "The operator can"
    return f"{can} recover {whole} of {len(figures)} columns well, and {part - whole} more in part."


def _of_text(findings: dict[str, Any]) -> str:
    return (
        f"There is no figure for the text in {listing(findings['texts'])}. Assume that the "
        "operator can tell whose text holds a word that the model has learnt from."
    )


def summary(findings: dict[str, Any]) -> list[str]:
    def listed(figures: dict[str, float]) -> str:
        return listing(list(figures), after=lambda name: f" {figures[name]:.2f}")

    lines = [verdict(findings)]
    if findings["columns"]:
        lines.append(f"Exposure, from 0 to 1: {listed(findings['columns'])}.")
    if findings["columns"] and findings["estimate"]:
        lines[1] += " That assumes, for each column, that the labels hang on it alone."
        lines.append(f"From {findings['sent']}: {listed(findings['typical'])}.")
    if findings["texts"]:
        lines.append(_of_text(findings))
    if findings["measures"]:
        lines.append(f"The client caps its exposure. {' '.join(findings['measures'])}")
    return [*map(printable, lines)]


def write_findings(path: Path, findings: dict[str, Any]) -> Path:
    """Returns the page's path."""
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=lambda value: printable(value) if type(value) is str else value,
    )
    template = environment.get_template("exposure.html")
    text = template.render(
        findings, verdict=verdict(findings), band=band, of_text=_of_text(findings)
    )
    write_json(path, findings)
    write_atomically(page := path.with_suffix(".html"), text.encode())
    return page
