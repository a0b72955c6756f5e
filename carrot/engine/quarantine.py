"""Records the changes that an asset withholds until the user accepts them."""

import shlex
from typing import Annotated, Literal

from pydantic import Field

from carrot.engine.context import Context
from carrot.engine.stored_models import StoredModel, VersionedModel, stored_as

# `add` keeps the earlier records beside the new ones, and `replace` drops them.
type Decision = Literal["accept", "add", "replace"]
DUMP_EFFECT = "Nothing of this change is published, and the earlier records stay. If the change is right"


class Quarantine(StoredModel):
    """One dump's withheld change. It holds no patient data."""

    # The dump's path, as messages show it and as `accept` takes it.
    dump_path: Annotated[str, stored_as("dump")]
    # A decision holds for this content alone.
    content_digest: Annotated[str, stored_as("content")]
    reasons: Annotated[list[str], stored_as("reasons")]
    requires_choice: Annotated[bool, stored_as("choice")] = False
    decision: Annotated[Decision | None, stored_as("decision")] = None
    # What is withheld meanwhile, and then the condition on which to accept it.
    effect: Annotated[str, stored_as("effect")] = DUMP_EFFECT

    def format_message(self, context: Context) -> str:
        """Return the reasons, and the command that publishes the change."""
        if context.config_path:
            arguments = ["--config", str(context.config_path), "accept", self.dump_path]
            command = f"run `carrot etl {shlex.join(arguments)}`"
        else:
            command = "run this command again with --accept"
        if self.requires_choice and context.config_path:
            command += " with --add to keep the earlier records too, or --replace to drop them"
        reasons = " ".join(self.reasons)
        return f"{self.dump_path} is quarantined. {reasons} {self.effect}, {command}."


class QuarantineList(VersionedModel):
    """The stored quarantines of one asset."""

    quarantines: Annotated[list[Quarantine], stored_as("quarantines")] = Field(default_factory=list)


def load_quarantines(context: Context, asset_identity: str) -> list[Quarantine]:
    """Return the asset's stored quarantines."""
    content = context.ledger.load_state(_get_state_key(asset_identity))
    location = f"the quarantine list in {context.ledger.directory}"
    return QuarantineList.deserialize(content, location).quarantines if content else []


def save_quarantines(context: Context, asset_identity: str, quarantines: list[Quarantine]) -> None:
    """Replace the asset's list. The caller holds the asset's lock."""
    content = QuarantineList(quarantines=quarantines).serialize()
    context.ledger.save_state(_get_state_key(asset_identity), content)


def _get_state_key(asset_identity: str) -> str:
    return f"quarantines of {asset_identity}"


class QuarantineReview:
    """Collects the quarantines of one run, which then replace those of the last run."""

    def __init__(self, context: Context, asset_identity: str) -> None:
        self._context, self._asset_identity = context, asset_identity
        self._stored = load_quarantines(context, asset_identity)
        self._current: dict[tuple[str, str], Quarantine] = {}

    def get_and_retain_decision(self, dump_path: str, content_digest: str) -> Decision | None:
        """Return what the user has decided on exactly this content, and keep that decision for the next run."""
        key = (dump_path, content_digest)
        for stored in self._stored:
            if stored.decision and (stored.dump_path, stored.content_digest) == key:
                # It must outlive a run in which the dump fails for another reason.
                self._current[key] = stored
                return stored.decision
        return "accept" if self._context.accepts_all else None

    def add_quarantine(self, quarantine: Quarantine) -> str:
        """Record `quarantine`, and return the failure to report."""
        self._current[quarantine.dump_path, quarantine.content_digest] = quarantine
        return quarantine.format_message(self._context)

    def discard_decisions(self, dump_path: str) -> None:
        """Forget the decisions on `dump_path`, once its accepted content is committed."""
        self._current = {
            key: quarantine
            for key, quarantine in self._current.items()
            if not (quarantine.decision and quarantine.dump_path == dump_path)
        }

    def save_quarantines(self) -> None:
        """Store the collected quarantines, if they differ from the stored ones."""
        if (quarantines := list(self._current.values())) != self._stored:
            save_quarantines(self._context, self._asset_identity, quarantines)
            self._stored = quarantines
