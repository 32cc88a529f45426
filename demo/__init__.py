"""The demo: a workflow, a latent and a tiny trained VAE."""
