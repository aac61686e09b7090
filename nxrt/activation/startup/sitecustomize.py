"""Python runs this as it starts under `nxrt exec`. nxrt itself is imported only when ORT is."""

import os
import sys

_folder, _settings = os.path.dirname(__file__), os.environ.get("NXRT_EXEC")

sys.path.insert(0, os.path.dirname(_folder))
try:
    from _nxrt_import_hook import ImportHook  # type: ignore[import-not-found]
finally:
    del sys.path[0]


def _start(library: str) -> None:
    _hook.remove()
    try:
        from nxrt.activation.switch import start_under_exec

        start_under_exec(_settings)
    except Exception as error:
        import logging

        logging.getLogger("nxrt").warning(
            "nxrt cannot start in %s, so ORT runs its models: %r", sys.executable, error
        )


def _run_next_sitecustomize() -> None:
    """Runs the one that this file hides, which then takes its place in `sys.modules`."""
    sys.path[:] = [entry for entry in sys.path if entry != _folder]
    this = sys.modules.pop("sitecustomize")
    try:
        __import__("sitecustomize")
    except ImportError as error:
        if error.name != "sitecustomize":
            raise
    finally:
        sys.modules.setdefault("sitecustomize", this)


_hook = ImportHook(("onnxruntime", "onnxruntime_genai"), _start)
if _settings:
    _hook.install()
_run_next_sitecustomize()
