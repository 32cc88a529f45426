"""Reads a workflow in any form, checks the whole of it, and runs it here or in a real ComfyUI."""
