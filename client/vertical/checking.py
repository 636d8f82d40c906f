"""A serving party, with what is wrong with its file."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, replace

from securesplit.client.hook import Hook
from securesplit.client.settings import PartySettings
from securesplit.client.vertical.live import LiveParty
from securesplit.client.vertical.model import FinishedParty
from securesplit.client.vertical.party import VerticalParty
from securesplit.core.inputs.features import TableFeatures
from securesplit.core.inputs.profile import Profile
from securesplit.core.reloading import Problems

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class CheckedParty:
    party: VerticalParty
    problems: Problems
    training_rows: int | None = None

    @property
    def ids(self) -> list[str]:
        return self.party.ids


def with_stored_rules(settings: PartySettings) -> PartySettings:
    """A model normalises ids as it did in training, as the server's side of it does."""
    rules = tuple(settings.stored(FinishedParty).source.normalize)
    if settings.own.normalize not in ((), rules):
        listed = ", ".join(rules)
        log.warning("The model in %s keeps its own rules for ids: [%s].", settings.folder, listed)
    return replace(settings, own=settings.own.model_copy(update={"normalize": rules}))


def checked_party(
    settings: PartySettings,
    hook: Hook,
    check: bool = True,
    cutoffs: Mapping[str, float] | None = None,
) -> CheckedParty:
    if settings.own.live:
        return CheckedParty(LiveParty(settings, hook), {})
    features = settings.features(cutoffs)
    party = VerticalParty(settings, hook, features)
    if not (check and isinstance(features, TableFeatures)):
        return CheckedParty(party, {})
    stored = FinishedParty.load(settings.folder)
    preprocessing = stored.preprocessing["table"]
    profile = stored.profile or Profile.implied(preprocessing)
    return CheckedParty(party, profile.problems(features.table, preprocessing), profile.rows)
