"""Writes the header with Hopper's matrix instruction."""

import torch

_PTX_TYPES = {torch.bfloat16: "bf16", torch.float16: "f16"}


def wgmma_header(columns: int, dtype: torch.dtype, transposed_b: bool = False) -> tuple[str, str]:
    """The instruction names each of its registers, which no C++ template can spell out."""
    count, kind = columns // 2, _PTX_TYPES[dtype]
    registers = ", ".join(f"%{i}" for i in range(count))
    sums = ", ".join(f'"+f"(sums[{i}])' for i in range(count))
    return "wgmma.cuh", (
        f"DEVICE void wgmma(float (&sums)[{count}], u64 a, u64 b) {{\n"
        f'  asm volatile("wgmma.mma_async.sync.aligned.m64n{columns}k16.f32.{kind}.{kind} "\n'
        f'               "{{{registers}}}, %{count}, %{count + 1}, 1, 1, 1, 0, {transposed_b:d};"\n'
        f'               : {sums} : "l"(a), "l"(b));\n'
        "}\n"
    )
