"""Matches an output with its state after the output was renamed, or after the project or its state was moved."""

from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

from carrot.engine.context import Context
from carrot.engine.ledger import Ledger
from carrot.errors import CarrotError
from carrot.omop.dumps.discovery import OmopInput
from carrot.omop.state.catalog import GENERATION_ID_KEY, STATE_KEY, OutputCatalog
from carrot.omop.state.output_state import OutputState, get_state_directory, list_output_states


def adopt_orphaned_state(
    state: OutputState,
    recovery_metadata: dict[str, Any],
    inputs: list[OmopInput],
    current_outputs: Collection[str],
    context: Context,
) -> None:
    """If `state` does not exist, move into its place the state of the output that it replaces in the config.

    An existing output continues the state of its own generation. A new output continues a state that read its inputs.

    Args:
        recovery_metadata: What the output has recorded of its state. It is empty for a new output.
        current_outputs: The identities of the config's outputs, whose states are in use.

    Raises:
        CarrotError: Several states qualify.
    """
    if state.exists():
        return
    ledger, config_name = context.ledger, context.config_name
    used_directories = {OutputState.from_identity(ledger, identity).directory for identity in current_outputs}
    candidates = []
    for other_state in list_output_states(ledger):
        owner = other_state.load_owner()
        if other_state.directory in used_directories or (owner and owner.config_name != config_name):
            continue
        catalog = other_state.load_catalog()
        if recovery_metadata:
            is_predecessor = catalog.generation_id == recovery_metadata[GENERATION_ID_KEY]
        else:
            dump_paths = [dump.path for dump in catalog.dumps] if owner and config_name else []
            is_predecessor = any(map(_create_input_predicate(inputs, ledger), dump_paths))
        if is_predecessor:
            candidates.append(other_state)
    if len(candidates) > 1:
        raise CarrotError(
            f"{inputs[0].location}: several outputs were removed from the config, so carrot cannot tell "
            "whose person ids and records this output continues. Change one `output` at a time."
        )
    if candidates:
        state.move_from(candidates[0], is_same_output=bool(recovery_metadata))


def check_output_ownership(
    state: OutputState, catalog: OutputCatalog, recovery_metadata: dict[str, Any], output_name: str
) -> None:
    """Raise `CarrotError` if the output was written from another project's state, and that state still exists."""
    if not recovery_metadata.get(STATE_KEY) or recovery_metadata[GENERATION_ID_KEY] == catalog.generation_id:
        return
    if other_directory := state.find_other_project_state(recovery_metadata[STATE_KEY]):
        raise CarrotError(
            f"{output_name} belongs to the project whose state directory is {other_directory}, and this run would use "
            f"{state.state_directory}, so nothing was changed. Run carrot from {other_directory.parent}, or set "
            "`settings.state_dir`. For another project, use another `output`. To transfer the output to this project, "
            "move that state directory here."
        )


def rebase_dump_paths(catalog: OutputCatalog, old_state_path: str, inputs: list[OmopInput], ledger: Ledger) -> None:
    """Correct the dumps' relative paths if the state has moved from `old_state_path` and the inputs have not."""
    old_project = get_state_directory(old_state_path).parent
    if not old_state_path or old_project == ledger.project_directory:
        return
    is_in_inputs = _create_input_predicate(inputs, ledger)
    for dump in catalog.dumps:
        rebased_path = ledger.get_relative_path(old_project / dump.path)
        if is_in_inputs(rebased_path) and not is_in_inputs(dump.path):
            dump.path = rebased_path


def _create_input_predicate(inputs: list[OmopInput], ledger: Ledger) -> Callable[[str], bool]:
    """Return a test for whether a dump's path is one of `inputs`, or lies directly in one."""
    input_paths = {Path(ledger.get_relative_path(omop_input.path)) for omop_input in inputs}
    return lambda path: not input_paths.isdisjoint((Path(path), Path(path).parent))
