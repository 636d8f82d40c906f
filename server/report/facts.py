"""What a run's folder says of the run, finished or not."""

from pathlib import Path
from typing import Any

from securesplit.core.errors import InputError
from securesplit.core.files import read_json
from securesplit.core.storage.run_folder import RunFolder
from securesplit.core.tasks.marked import Marked, MarkedClasses

# The fields of progress.json, with those of result.json over them once there is one.
Facts = dict[str, Any]


def read_facts(run: Path) -> Facts:
    folder = RunFolder(run)
    progress, result = (
        read_json(path) if path.exists() else {} for path in (folder.progress, folder.result)
    )
    if not (progress or result):
        raise InputError(
            f"{run} holds neither result.json nor progress.json. Name the --out folder of `run` or "
            "`server`. A run gets a report at its next checkpoint, also after --resume."
        )
    # Every result has `drifting`, but progress.json only if a defense that can name a party does.
    return progress | result | {"finished": bool(result), "watched": "drifting" in progress}


def completed(facts: Facts, marked: Marked | None) -> Facts:
    """With the figures that an earlier release did not store, as far as the answers give them."""
    if "intervals" in facts or not isinstance(marked, MarkedClasses):
        return facts
    positive = {} if marked.positive is None else {"positive": marked.classes[marked.positive]}
    return marked.figures() | {"by_class": marked.by_class()} | positive | facts


def party_names(facts: Facts) -> list[str]:
    dataset = facts["job"]["dataset"]
    return [f"p{n}" for n in range(dataset["parties"])] if dataset else [*facts["job"]["parties"]]


def id_rules(facts: Facts) -> list[str]:
    return [*(facts["job"]["labels"] or {}).get("normalize", ())]


def main_metric(facts: Facts) -> str:
    """With two classes the commonest one alone can be very accurate, so AUC says more."""
    if not facts["classes"]:
        return "r2"
    # Clients that each hold one class can report no AUC.
    ranked = facts["job"]["mode"] == "vertical" or facts.get("auc") is not None
    return "auc" if len(facts["classes"]) == 2 and ranked else "accuracy"


def chance_level(facts: Facts) -> float:
    """The main figure of a model that knows nothing."""
    if (metric := main_metric(facts)) != "accuracy":
        return 0.5 if metric == "auc" else 0
    return float(facts.get("commonest_share", 1 / len(facts["classes"])))


def label_protection(facts: Facts) -> bool:
    """Whether the defense of that name added noise to the gradients."""
    return bool(facts.get("labels_protected"))


def rejected_shares(facts: Facts) -> dict[str, float]:
    """Of each party's training blocks. Empty for a run that was stored without them."""
    epochs = facts.get("chronicle", {}).get("by_epoch", [])
    shares = {}
    for index, party in enumerate(party_names(facts)):
        if received := sum(epoch[0][index] for epoch in epochs):
            shares[party] = sum(epoch[1][index] for epoch in epochs) / received
    return shares
