"""Compiled kernels, their torch twins, and the choice between them."""
