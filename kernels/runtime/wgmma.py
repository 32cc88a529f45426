"""Writes the headers with Hopper's matrix instruction. It names each of its registers, which no template can spell."""

import torch

ALIGNMENT_AND_BARRIER_BYTES = 2048
"""The shared memory that a kernel with hopper.cuh's rings needs beside their buffers."""

_PTX_TYPES = {torch.bfloat16: "bf16", torch.float16: "f16"}


def _function(columns: int, dtype: torch.dtype, a_type: str, operands: str, inputs: str) -> str:
    count, kind = columns // 2, _PTX_TYPES[dtype]
    registers = ", ".join(f"%{i}" for i in range(count))
    sums = ", ".join(f'"+f"(sums[{i}])' for i in range(count))
    return (
        f"DEVICE void wgmma(float (&sums)[{count}], {a_type} a, u64 b) {{\n"
        f'  asm volatile("wgmma.mma_async.sync.aligned.m64n{columns}k16.f32.{kind}.{kind} "\n'
        f'               "{{{registers}}}, {operands};"\n'
        f'               : {sums} : {inputs}, "l"(b));\n'
        "}\n"
    )


def wgmma_header(columns: int, dtype: torch.dtype, transposed_b: bool = False) -> tuple[str, str]:
    operands = f"%{columns // 2}, %{columns // 2 + 1}, 1, 1, 1, 0, {transposed_b:d}"
    return "wgmma.cuh", _function(columns, dtype, "u64", operands, '"l"(a)')


def wgmma_from_registers_header(columns: int, dtype: torch.dtype) -> tuple[str, str]:
    """`a` is four registers, and `b` is transposed."""
    *a, b = (f"%{columns // 2 + i}" for i in range(5))
    inputs = ", ".join(f'"r"(a[{i}])' for i in range(4))
    operands = f"{{{', '.join(a)}}}, {b}, 1, 1, 1, 1"
    return "wgmma_from_registers.cuh", _function(columns, dtype, "const u32*", operands, inputs)
