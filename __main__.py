"""`python custom_nodes/ComfyUI-Tacit doctor`: the `tacit` command, for a clone that pip has not installed."""

import importlib
import importlib.util
import sys
from pathlib import Path

_ROOT, _PACKAGE = Path(__file__).resolve().parent, "comfyui_tacit"


def _load_root_as_package() -> None:
    spec = importlib.util.spec_from_file_location(_PACKAGE, _ROOT / "__init__.py")
    assert spec is not None
    assert spec.loader is not None
    sys.modules[_PACKAGE] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[_PACKAGE])


if __name__ == "__main__":
    # Python may have put the root on sys.path, where `nodes` and `kernels` would hide other packages.
    sys.path[:] = [folder for folder in sys.path if Path(folder).resolve() != _ROOT]
    if not __package__:
        _load_root_as_package()
    importlib.import_module(".cli", _PACKAGE).console_script()
