"""The TacitDoctor node."""

from typing import Any

from ..comfyui.inputs import CATEGORY, always_changed
from ..comfyui.node_text import show
from ..comfyui.reports import with_report
from ..doctor.examination import examine
from ..doctor.finding import as_text
from ..log import logger


class TacitDoctor:
    DESCRIPTION = "Tests the card, the driver, torch, CuPy and each of Tacit's routes, and gives a fix for each fault."
    CATEGORY = CATEGORY
    FUNCTION = "examine"
    OUTPUT_NODE = True
    RETURN_TYPES = ("STRING",)
    RETURN_NAMES = ("report",)
    OUTPUT_TOOLTIPS = ("The same text as on the node and in the console.",)

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        return {"required": {}}

    @classmethod
    def IS_CHANGED(cls) -> float:
        return always_changed()

    def examine(self) -> dict[str, Any]:
        report = as_text(list(examine()))
        logger.info("[Tacit] The doctor's report:\n%s", report)
        show(report, is_table=True)
        return with_report(report=report)
