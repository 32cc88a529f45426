"""All that knows ComfyUI, apart from the node classes."""
