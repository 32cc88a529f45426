"""What every stand-in for one of ComfyUI's own nodes is given."""

from typing import Any

from .folders import Folders
from .output_names import OutputNames


class StockNode:
    FUNCTION = "run"
    FILE_INPUT: str | None = None
    """The input that `find` takes."""

    def __init__(self, folders: Folders, names: OutputNames, metadata: dict[str, Any]) -> None:
        """`metadata` is the workflow, to be saved inside pictures and latents."""
        self._folders, self._names, self._metadata = folders, names, metadata
