"""Links of the interceptor chain: tensors in, verdict out, with no network and no files."""

from securesplit.core.registry import Registry
from securesplit.defenses.base import Batch, Defense, Setup, Verdict

__all__ = ["DEFENSES", "Batch", "Defense", "Setup", "Verdict"]

DEFENSES = Registry(
    "defense",
    Defense,
    {
        "anp": "securesplit.defenses.baselines.pruning:AdversarialPruning",
        "dp": "securesplit.defenses.baselines.noise:Noise",
        "hdbscan": "securesplit.defenses.baselines.row_filters:Hdbscan",
        "mp": "securesplit.defenses.baselines.pruning:MagnitudePruning",
        "multi-krum": "securesplit.defenses.baselines.row_filters:MultiKrum",
        "trmean": "securesplit.defenses.baselines.row_filters:TrimmedMean",
        "vflip": "securesplit.defenses.baselines.vflip:Vflip",
        "label-protection": "securesplit.defenses.label_protection:LabelProtection",
        "quorum": "securesplit.defenses.quorum.defense:Quorum",
        "securesplit": "securesplit.defenses.securesplit:SecureSplit",
    },
)
