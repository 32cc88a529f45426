"""Finds the input files that a graph names and that lie on this machine, for a run on a server."""

import contextlib
import functools
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from ..errors import InputError
from .catalog import Catalog, InputSpec, NodeSpec
from .folders import Folders
from .graph import Graph, Node
from .validation import running_order
from .values import checked_value

# These list the input folder too, but do not declare that they take uploads.
_FILE_INPUTS = {
    "LoadLatent": "latent",
    "TacitLoadTensor": "file",
    "VHS_LoadVideo": "video",
    "VHS_LoadVideoFFmpeg": "video",
    "VHS_LoadAudioUpload": "audio",
}


def _file_inputs(class_type: str, spec: NodeSpec) -> list[InputSpec]:
    # Load Image (from Outputs) has an upload button, but its files are the server's results.
    uploading = (item for item in spec.inputs if item.takes_uploads or item.name == _FILE_INPUTS.get(class_type))
    return [item for item in uploading if item.options.get("image_folder", "input") == "input"]


def _local_file(folders: Folders, name: object) -> Path | None:
    if isinstance(name, str) and not name.endswith((" [output]", " [temp]")):
        with contextlib.suppress(InputError, ValueError):
            return folders.input_file(name)
    return None


def _fault(folders: Folders, spec: InputSpec, name: str) -> str | None:
    try:
        if _local_file(folders, name) is None:
            checked_value(spec, name)
    except InputError as error:
        return f"{error} A file in {folders.input} would be uploaded; --input-dir names another folder."
    return None


def taking_local_files(class_type: str, spec: NodeSpec, folders: Folders) -> NodeSpec:
    """`spec`, for which a file on this machine is as good as one on the server."""
    checks = {item.name: functools.partial(_fault, folders, item) for item in _file_inputs(class_type, spec)}
    return replace(spec, checks=checks)


def local_files(graph: Graph, catalog: Catalog, folders: Folders) -> Iterator[tuple[Node, str, Path]]:
    """Each node that will run, with its input that names a file here, and that file."""
    for node in running_order(graph, catalog):
        for item in _file_inputs(node.class_type, catalog[node.class_type]):
            if path := _local_file(folders, node.inputs.get(item.name)):
                yield node, item.name, path
