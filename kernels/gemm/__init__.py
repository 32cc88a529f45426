"""Matrix products: our own kernels, and the router that chooses between them and cuBLAS."""
