"""Trains the demo's tiny Wan 2.1 VAE on generated scenes. The demo runs without it."""
