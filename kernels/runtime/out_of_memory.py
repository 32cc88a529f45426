"""Recognising an allocation that failed."""

import torch

# Only CUDA's caching allocator has an error type. Pinned memory, cuBLAS, Apple GPUs and the CPU have just these words.
_WORDS = ("out of memory", "alloc_failed", "defaultcpuallocator")


def is_out_of_memory(error: Exception) -> bool:
    return isinstance(error, torch.cuda.OutOfMemoryError) or any(words in str(error).lower() for words in _WORDS)
