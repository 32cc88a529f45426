"""The fused convolution layer on every route, and the other operations of a VAE."""
