"""What a route compiles its kernels for."""

from dataclasses import dataclass

import torch

from .compiler import Variant

ELEMENTS = {torch.float16: 0, torch.bfloat16: 1, torch.float32: 2}  # as in basics.cuh


@dataclass(frozen=True)
class Target:
    architecture: str
    dtype: torch.dtype
    before_ampere: bool
    """Use no instruction that came with Ampere."""

    def variant(
        self,
        name: str,
        defines: dict[str, int],
        *,
        headers: tuple[tuple[str, str], ...] = (),
        shared_bytes: int = 0,
        file: str | None = None,
    ) -> Variant:
        defines = {"ELEMENT": ELEMENTS[self.dtype], "BEFORE_AMPERE": int(self.before_ampere), **defines}
        return Variant(name, self.architecture, tuple(defines.items()), headers, shared_bytes, file)
