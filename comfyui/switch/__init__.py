"""The one switch, which accelerates every VAE in a ComfyUI with no change to any graph."""
