"""The card, and compiling, loading and launching kernels on it."""
