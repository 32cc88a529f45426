"""Where the demo's files are. The latent and the VAE lie beside the workflow, where `tacit run` looks by default."""

from pathlib import Path

WORKFLOW_FILE = Path(__file__).absolute().parents[1] / "workflows" / "decode_latent.json"
LATENT_FILE = WORKFLOW_FILE.with_name("demo.latent")
VAE_FILE = WORKFLOW_FILE.with_name("demo_vae.safetensors")
