"""`python -m comfyui_tacit.demo`: `tacit run` on the demo's workflow, wherever pip put it, with the same options."""

import sys

from ..cli import console_script
from .files import WORKFLOW_FILE

if __name__ == "__main__":
    sys.argv[1:1] = ["run", str(WORKFLOW_FILE)]
    console_script()
