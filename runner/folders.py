"""Where a run finds its files and writes its results. No name in a workflow leads out of these folders."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath

from ..atomic import check_writable
from ..errors import InputError
from ..files.file_names import leaves_its_folder, path_fault, with_legal_characters
from .graph import nearest


def _find(name: str, folders: Sequence[Path], option: str) -> Path:
    if leaves_its_folder(name):
        cause = "is a full path" if PureWindowsPath(name).anchor else f"is outside {folders[-1]}"
        raise InputError(f"{name!r} {cause}. Give the file's name, and its folder with {option}.")
    relative = name.replace("\\", "/")
    try:
        for folder in folders:
            if (folder / relative).is_file():
                return folder / relative
        match = nearest(relative, (path.name for folder in folders for path in folder.glob("*")))
    except OSError:  # A name too long for any file.
        match = None
    hint = f" The nearest name is {match}." if match else ""
    raise InputError(
        f"there is no file {name!r} in {folders[-1]}. Put it there, or name its folder with {option}.{hint}"
    )


@dataclass(frozen=True)
class Folders:
    input: Path
    models: Path
    output: Path

    def input_file(self, name: str) -> Path:
        """ComfyUI marks a file that is among the results by ending its name in " [output]"."""
        if name.endswith(" [output]"):
            return _find(name.removesuffix(" [output]"), [self.output], "--output-dir")
        return _find(name.removesuffix(" [input]"), [self.input], "--input-dir")

    def model_file(self, kind: str, name: str) -> Path:
        return _find(name, [self.models / kind, self.models], "--models-dir")

    def check_output(self) -> None:
        check_writable(self.output, "Choose another --output-dir.")

    def output_path(self, name: str) -> Path:
        """Makes the folder for it."""
        if fault := path_fault(name):
            raise InputError(fault)
        path = self.output / with_legal_characters(name).replace("\\", "/")
        if not path.parent.resolve().is_relative_to(self.output.resolve()):
            raise InputError(f"{path.parent} is a link to outside the output folder. Use another name.")
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(f"Cannot make the folder {path.parent}: {error.strerror}. Use another name.") from error
        return path
