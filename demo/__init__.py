"""The demo's tiny Wan 2.1 VAE: the scenes that it learns from, and how it is trained."""
