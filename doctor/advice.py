"""The fixes that more than one check gives."""

from ..kernels.runtime.cuda_errors import killed_the_context

TORCH_PAGE = "https://pytorch.org/get-started/locally/"
UPDATE_DRIVER = "Install the newest driver from https://www.nvidia.com/drivers and restart the computer."
REPORT = "Report this to ComfyUI-Tacit, with all of the doctor's output."
ZLUDA = (
    "If cuBLAS fails or a library is not found, patch ZLUDA's libraries into torch again: a torch update undoes that. "
    "Set DISABLE_ADDMM_CUDA_LT=1 before starting ComfyUI. Where AMD has a ROCm build of torch for the card, use that."
)


def install_torch(build: str) -> str:
    return f"Install torch, torchvision and torchaudio {build} ({TORCH_PAGE}), then run install.py again."


def fix_for_passing_fault(error: BaseException) -> str | None:
    """For an error that comes from the card's state, whichever check happened to meet it."""
    if killed_the_context(error):
        return "Restart ComfyUI: after this error the card serves nothing more in the same process."
    words = str(error).lower().replace("_", " ")
    if "out of memory" in words or "alloc failed" in words:
        return "The card is full. Unload ComfyUI's models or close other programs that use it, and try again."
    return None
