"""Opens safetensors and torch files, and says what a file is when it is neither."""

import json
import os
import pickle
import warnings
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import safetensors
import torch

from ..errors import InputError
from .tensor_header import MAX_HEADER_BYTES, limit_passed_by

Shape = tuple[int, ...]

_DOWNLOAD_AGAIN = "Download or copy it again."
_ZIP_MAGIC, _PICKLE_MAGIC = b"PK\x03\x04", b"\x80"
_HEADER_LENGTH_BYTES, _FORMATS_MAX_HEADER_BYTES = 8, 100_000_000
_MAX_AXES = 64
_TORCH_CAN_MAP = torch.__version__ >= "2.1"
_OTHER_FORMATS = {b"GGUF": "a GGUF file", b"\x89PNG": "a PNG image", b"\x93NUMPY": "a NumPy array"}


class TensorFile:
    """The tensors in one file. Shapes are known at once; values are read on request."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser()
        self._unpickled: dict[str, torch.Tensor] | None = None
        self.metadata: dict[str, str] = {}
        try:
            if self.path.is_fifo():  # Opening one would wait for a writer.
                raise InputError(f"{self.path} is a pipe, which cannot be read twice. Save it to a file first.")
            with self.path.open("rb") as file:
                start = file.read(1024)
        except OSError as error:
            cause = "it is a folder; name the file in it" if self.path.is_dir() else error.strerror
            raise InputError(f"Cannot read {self.path}: {cause}.") from error

        self.shapes: dict[str, Shape]
        if _is_safetensors(start):
            self.shapes = self._read_header(int.from_bytes(start[:_HEADER_LENGTH_BYTES], "little"))
        elif start.startswith((_ZIP_MAGIC, _PICKLE_MAGIC)):
            self._unpickled = tensors_in(self._unpickle(zipped=start.startswith(_ZIP_MAGIC)))
            self.shapes = {key: tuple(tensor.shape) for key, tensor in self._unpickled.items()}
        else:
            raise InputError(f"{self.path} {_what_else(start)}")
        if (axes := max(map(len, self.shapes.values()), default=0)) > _MAX_AXES:
            raise InputError(
                f"{self.path} has a tensor of {axes:,} axes, and the limit is {_MAX_AXES}. Check the file."
            )

    def __str__(self) -> str:
        return str(self.path)

    def read(self, keys: Iterable[str]) -> dict[str, torch.Tensor]:
        """Copies, so that nothing keeps the file mapped and it can be replaced."""
        if self._unpickled is not None:
            return {key: self._unpickled[key].detach().clone() for key in keys}
        with safetensors.safe_open(self.path, framework="pt") as file:
            return {key: file.get_tensor(key).clone() for key in keys}

    def _header(self, header_bytes: int) -> bytes:
        with self.path.open("rb") as file:
            file.seek(_HEADER_LENGTH_BYTES)
            return file.read(header_bytes)

    def _check_header_size(self, header_bytes: int) -> None:
        if limit := limit_passed_by(self._header(min(header_bytes, MAX_HEADER_BYTES + 1))):
            raise InputError(
                f"{self.path} has a header of more than the limit of {limit}. "
                "Check the file, or save it again without its metadata."
            )

    def _read_header(self, header_bytes: int) -> dict[str, Shape]:
        self._check_header_size(header_bytes)
        try:
            with safetensors.safe_open(self.path, framework="pt") as file:
                self.metadata = file.metadata() or {}
                return {key: tuple(file.get_slice(key).get_shape()) for key in file.keys()}  # noqa: SIM118
        except safetensors.SafetensorError as error:
            size, promised = self.path.stat().st_size, self._promised_size(header_bytes)
            if size < promised:
                raise InputError(
                    f"{self.path} is cut off: it has {size:,} bytes of at least {promised:,}. {_DOWNLOAD_AGAIN}"
                ) from error
            raise InputError(f"{self.path} is a damaged safetensors file ({error}). {_DOWNLOAD_AGAIN}") from error

    def _promised_size(self, header_bytes: int) -> int:
        try:
            header = json.loads(self._header(header_bytes))
            data_bytes = max(int(entry["data_offsets"][1]) for key, entry in header.items() if key != "__metadata__")
        except (ValueError, LookupError, TypeError, RecursionError, OverflowError):
            data_bytes = 0
        return _HEADER_LENGTH_BYTES + header_bytes + data_bytes

    def _unpickle(self, zipped: bool) -> Any:
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                # torch picks its reader by extension when given a name, so a misnamed file goes in as a file object.
                if zipped and self.path.suffix != ".safetensors" and _TORCH_CAN_MAP:
                    return torch.load(str(self.path), map_location="cpu", weights_only=True, mmap=True)
                with self.path.open("rb") as file:
                    return torch.load(file, map_location="cpu", weights_only=True)
        except Exception as error:  # torch reports damage with whatever its reader happened to hit.
            if isinstance(error, pickle.UnpicklingError) and "GLOBAL" in str(error):
                raise InputError(
                    f"{self.path} holds Python objects besides tensors, and opening those could run code. "
                    "Use a safetensors version of it."
                ) from error
            raise InputError(
                f"{self.path} is a cut-off or damaged torch file, or some other archive. {_DOWNLOAD_AGAIN}"
            ) from error


def _is_safetensors(start: bytes) -> bool:
    header_bytes = int.from_bytes(start[:_HEADER_LENGTH_BYTES], "little")
    return start[_HEADER_LENGTH_BYTES:].startswith(b"{") and header_bytes <= _FORMATS_MAX_HEADER_BYTES


def tensors_in(stored: Any, key: str = "") -> dict[str, torch.Tensor]:
    """Flatten nested dictionaries, such as a trainer's {"state_dict": ...}, into dotted keys."""
    if isinstance(stored, torch.Tensor):
        return {key: stored}
    tensors: dict[str, torch.Tensor] = {}
    if isinstance(stored, Mapping):
        for name, value in stored.items():
            tensors |= tensors_in(value, f"{key}.{name}" if key else str(name))
    return tensors


def _what_else(start: bytes) -> str:
    if not start:
        return f"is empty. {_DOWNLOAD_AGAIN}"
    if not any(start):
        return f"starts with nothing but zeros, as an unfinished download does. {_DOWNLOAD_AGAIN}"
    # Dropping zeros and a byte-order mark reads UTF-16 from PowerShell too.
    text = start.replace(b"\0", b"").lstrip(b"\xef\xbb\xbf\xff\xfe \t\r\n").lower()
    if text.startswith(b"version https://git-lfs"):
        return "is a Git LFS pointer, not the file itself. Run `git lfs pull`, or download the file directly."
    if text.startswith((b"<!doctype", b"<html", b"<head", b"<?xml", b"<!--")):
        return "is an HTML page, saved in place of the download. Use the direct download link, signed in if need be."
    kind = next((kind for magic, kind in _OTHER_FORMATS.items() if start.startswith(magic)), None)
    if kind:
        return f"is {kind}. Use a safetensors or torch file."
    if len(start) <= _HEADER_LENGTH_BYTES:
        return f"is cut off after {len(start)} bytes. {_DOWNLOAD_AGAIN}"
    return f"is neither a safetensors nor a torch file: it starts with {start[:24]!r}. Check the path and the download."
