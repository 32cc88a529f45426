"""The demo: how to run it, the scenes that its tiny Wan 2.1 VAE learns from, and how that is trained."""
