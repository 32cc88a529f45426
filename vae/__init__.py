"""The decoding engine, the VAE families that it runs, and their files."""
