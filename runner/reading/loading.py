"""From a workflow as it was written to a graph that is ready to run."""

from ..catalog import Catalog
from ..graph import Graph, from_api
from ..validation import checked_graph
from .documents import Document
from .overrides import apply_overrides
from .ui_graph import from_ui


def load_graph(document: Document, catalog: Catalog, settings: list[str]) -> Graph:
    strict = document.is_handwritten
    graph = from_ui(document.content, catalog) if document.is_ui_format else from_api(document.content, strict)
    apply_overrides(graph, catalog, settings, document.content if document.is_ui_format else None)
    return checked_graph(graph, catalog, strict)
