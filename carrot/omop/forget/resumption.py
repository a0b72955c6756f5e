"""Lets a build finish an erasure that was interrupted. It imports no data library unless one is pending."""

from carrot.engine.context import Context
from carrot.engine.graph import Graph
from carrot.omop.state.erasure_list import ErasureFile


def resume_erasure(graph: Graph, context: Context) -> list[str]:
    """Complete a pending erasure after a build has updated the outputs, and return any failures."""
    erasure_file = ErasureFile.from_context(context)
    if erasure_file.is_applied(erasures := erasure_file.load_list()):
        return []
    from carrot.omop.forget.completion import are_outputs_erased, complete_erasure

    if not are_outputs_erased(graph, context, erasures):
        return []
    failures = complete_erasure(graph, context).failures
    return [f"An erasure is unfinished: {failure}" for failure in failures]
