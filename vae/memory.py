"""Telling when memory has run out."""

import torch

# Only CUDA's caching allocator has an error type. Pinned memory, cuBLAS, Apple GPUs and the CPU have just these words.
_OUT_OF_MEMORY_WORDS = ("out of memory", "alloc_failed", "defaultcpuallocator")


def is_out_of_memory(error: RuntimeError) -> bool:
    message = str(error).lower()
    return isinstance(error, torch.cuda.OutOfMemoryError) or any(words in message for words in _OUT_OF_MEMORY_WORDS)
