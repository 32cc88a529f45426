"""`python -m comfyui_tacit.demo`: `tacit run` on the demo's workflow, wherever pip put it, with the same options."""

import runpy
import sys

from .files import WORKFLOW_FILE

if __name__ == "__main__":
    sys.argv[1:1] = ["run", str(WORKFLOW_FILE)]
    runpy.run_module("comfyui_tacit", run_name="__main__")
