"""Runs graphs of our nodes, and the few stock ones around them, with no ComfyUI."""

import collections
import contextlib
import functools
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from ..comfyui.stand_in import standing_in
from ..errors import InputError, TacitError
from ..nodes import NODE_CLASS_MAPPINGS, NODE_DISPLAY_NAME_MAPPINGS
from ..vae.devices import choose_device
from ..vae.job import Progress
from .catalog import Catalog, NodeSpec
from .folders import Folders
from .graph import Graph, Node, to_api
from .output_names import OutputNames
from .report import Report, saved_names
from .stock_node import StockNode
from .stock_nodes import STOCK_NODES
from .validation import running_order
from .values import unwrapped

_CLASSES: dict[str, Any] = {cls.__name__: cls for cls in STOCK_NODES.values()} | NODE_CLASS_MAPPINGS
_DISPLAY_NAMES = {cls.__name__: name for name, cls in STOCK_NODES.items()} | NODE_DISPLAY_NAME_MAPPINGS
_ADVICE = "the built-in runner has no such node. If ComfyUI has it, add --comfyui DIR or --server URL."


class _Host:
    """Answers the calls of `comfyui/host.py`."""

    def __init__(self, folders: Folders, names: OutputNames, device: torch.device, report: Report) -> None:
        self._folders, self._names, self._device, self._report = folders, names, device, report

    def request_memory(self, device: torch.device, size: int) -> int:
        if device.type != "cuda":
            return sys.maxsize
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info(device)[0]

    def new_output_path(self, prefix: str, suffix: str) -> Path:
        return self._names.new_paths(prefix, suffix)[0]

    def raise_if_cancelled(self) -> None:
        """Ctrl-C raises by itself."""

    def progress_bar(self, total: int) -> Progress:
        self._report.progress(0, total)
        return self._report.progress

    def input_folder(self) -> Path:
        return self._folders.input

    def output_folder(self) -> Path:
        return self._folders.output

    def saves_metadata(self) -> bool:
        return True

    def video_from_file(self, path: Path) -> Path:
        return path

    def compute_device(self) -> torch.device:
        return self._device

    def intermediate_device(self) -> torch.device:
        return torch.device("cpu")


class BuiltInRunner:
    def __init__(self, folders: Folders, names: OutputNames, report: Report) -> None:
        self._folders, self._names, self._report = folders, names, report
        self.saves_metadata = True
        self.catalog = Catalog(_CLASSES, self._describe, _ADVICE)

    def _describe(self, class_type: str) -> NodeSpec:
        cls = _CLASSES[class_type]
        info = {
            "display_name": _DISPLAY_NAMES[class_type],
            "input": cls.INPUT_TYPES(),
            "output": cls.RETURN_TYPES,
            "output_name": getattr(cls, "RETURN_NAMES", None),
            "output_node": getattr(cls, "OUTPUT_NODE", False),
        }
        file_input = getattr(cls, "FILE_INPUT", None)
        return NodeSpec.from_info(info, {file_input: functools.partial(self._file_fault, cls)} if file_input else {})

    def _file_fault(self, loader: Any, name: str) -> str | None:
        try:
            loader(self._folders, self._names, {}).find(name)
        except InputError as error:
            return str(error)
        return None

    def run(self, graph: Graph, ui_workflow: dict[str, Any] | None) -> None:
        metadata = {"prompt": to_api(graph)} | ({"workflow": ui_workflow} if ui_workflow else {})
        order = running_order(graph, self.catalog)
        readers = collections.Counter(link.node for node in order for link in node.links.values())
        outputs: dict[str, Any] = {}
        for node in order:
            self._report.start(node.id, node.class_type)
            shown, outputs[node.id] = self._call(node, outputs, metadata if self.saves_metadata else {})
            self._report.finish()
            files = [self._folders.output / folder / name for folder, name in saved_names(shown)]
            self._report.results(node, shown, files)
            # Decoded frames take gigabytes, so each result goes once its last reader has run.
            readers.subtract(link.node for link in node.links.values())
            outputs = {node_id: result for node_id, result in outputs.items() if readers[node_id]}

    def _call(self, node: Node, outputs: dict[str, Any], metadata: dict[str, Any]) -> tuple[dict[str, Any], Any]:
        """What the node shows, and its outputs."""
        cls, declared = _CLASSES[node.class_type], self.catalog[node.class_type].inputs_given(node.inputs)
        values = {name: unwrapped(value) for name, value in node.inputs.items()}
        values |= {name: outputs[link.node][link.output] for name, link in node.links.items()}
        instance = cls(self._folders, self._names, metadata) if issubclass(cls, StockNode) else cls()
        extra = {name: value for name, value in metadata.items() if name != "prompt"}
        offered = {"PROMPT": metadata.get("prompt"), "EXTRA_PNGINFO": extra}
        hidden = {name: offered.get(kind) for name, kind in cls.INPUT_TYPES().get("hidden", {}).items()}
        try:
            with torch.inference_mode():
                returned = getattr(instance, cls.FUNCTION)(
                    **{name: values[name] for name in declared if name in values}, **hidden
                )
        except TacitError as error:
            error.args = (f"{node}: {error}",)
            raise
        except Exception as error:
            raise TacitError(f"{node} failed with {type(error).__name__}: {error} (--verbose shows where)") from error
        finally:
            self._names.release()
        return (returned.get("ui", {}), returned.get("result", ())) if isinstance(returned, dict) else ({}, returned)


@contextlib.contextmanager
def built_in_runner(folders: Folders, device: str | None, report: Report) -> Iterator[BuiltInRunner]:
    names = OutputNames(folders)
    with standing_in(_Host(folders, names, choose_device(device), report)):
        yield BuiltInRunner(folders, names, report)
