"""The TacitLoadTensor node."""

import contextlib
import os
from pathlib import Path
from typing import Any

from ..comfyui import host
from ..comfyui.inputs import CATEGORY, REPORT_TOOLTIP, TENSOR, always_changed
from ..comfyui.reports import describe, with_report
from ..errors import InputError
from ..files.tensor_file import TensorFile

_SUFFIXES = (".safetensors", ".sft")
_KEYS_TO_NAME = 8


class _SafetensorsFile(TensorFile):
    def _unpickle(self, zipped: bool) -> Any:
        # Anyone who reaches the server can upload to the input folder, and older torch cannot unpickle safely.
        raise InputError(f"{self.path} is a torch file or an archive. Save the tensor with safetensors instead.")


def _is_inside(folder: Path, path: Path) -> bool:
    # By name first: on Windows, merely resolving a network path contacts its server.
    named_inside = Path(os.path.abspath(path)).is_relative_to(os.path.abspath(folder))
    return named_inside and path.resolve().is_relative_to(folder.resolve())


def _path_of(file: str) -> Path:
    folder = host.input_folder()
    with contextlib.suppress(OSError, RuntimeError, ValueError):  # A name that no file can have, or a loop of links.
        if _is_inside(folder, folder / file):
            return folder / file
    raise InputError(f"{file!r} is not inside ComfyUI's input folder. Copy the file into {folder}.")


def _files() -> list[str]:
    folder = host.input_folder()
    paths = (Path(parent, name) for parent, _, names in os.walk(folder) for name in names)
    tensor_files = (path for path in paths if path.suffix.lower() in _SUFFIXES and os.path.isfile(path))
    return sorted(path.relative_to(folder).as_posix() for path in tensor_files if _is_inside(folder, path))


def _choose_key(keys: list[str], key: str, file: str) -> str:
    for spelling in (key, key.strip()):
        if spelling in keys:
            return spelling
    if len(keys) == 1 and not key.strip():
        return keys[0]
    if not keys:
        raise InputError(f"{file} holds no tensors. Choose another file.")
    # In a whole model's file, the names that contain what was typed are the useful ones.
    likely = [name for name in keys if key.strip().lower() in name.lower()] or keys
    names = ", ".join(likely[:_KEYS_TO_NAME])
    if len(likely) > _KEYS_TO_NAME:
        names += f" and {len(likely) - _KEYS_TO_NAME} more"
    cause = f"has no tensor {key!r}" if key.strip() else f"holds {len(keys)} tensors"
    raise InputError(f"{file} {cause}. Set key to one of: {names}.")


class TacitLoadTensor:
    DESCRIPTION = "Loads one tensor from a safetensors file in ComfyUI's input folder."
    CATEGORY = CATEGORY
    FUNCTION = "load"
    RETURN_TYPES = (TENSOR, "STRING")
    RETURN_NAMES = ("tensor", "report")
    OUTPUT_TOOLTIPS = ("In the shape and dtype that it was saved with.", REPORT_TOOLTIP)

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        key = "The tensor's name in the file. Leave it empty if the file holds only one."
        return {
            "required": {"file": (_files(), {"tooltip": "A .safetensors file in the input folder or below it."})},
            "optional": {"key": ("STRING", {"default": "", "tooltip": key})},
        }

    @classmethod
    def IS_CHANGED(cls, file: str | None = None, key: str = "") -> str | float:
        """The host leaves out a `file` that comes from another node, so that one is loaded every time."""
        with contextlib.suppress(InputError, OSError):
            if file is not None:
                status = _path_of(file).stat()
                return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns} {status.st_ino}"
        return always_changed()

    def load(self, file: str, key: str = "") -> dict[str, Any]:
        stored = _SafetensorsFile(_path_of(file))
        key = _choose_key(sorted(stored.shapes), key, file)
        tensor = stored.read([key])[key]
        return with_report(tensor, report=f"{describe(tensor)}, {key} in {file}")
