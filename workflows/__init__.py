"""Example graphs, and the runner behind `tacit run`. ComfyUI offers each .json in this folder as a template."""
