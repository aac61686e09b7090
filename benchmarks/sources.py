"""Where real models come from: the Hugging Face hub, or an export into the user's cache."""

import os
import subprocess
import sys
from pathlib import Path

import platformdirs

EXPORT_PYTHON = "NXRT_EXPORT_PYTHON"


def from_hub(repository: str, filename: str) -> Path:
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import LocalEntryNotFoundError

    try:
        return Path(hf_hub_download(repository, filename, local_files_only=True))
    except LocalEntryNotFoundError:
        return Path(hf_hub_download(repository, filename))


def exported(name: str) -> Path:
    """The model that `export.py` calls `name`, exported on first use."""
    path = platformdirs.user_cache_path("nxrt-benchmarks", ensure_exists=True) / f"{name}.onnx"
    if not path.exists():
        python = os.environ.get(EXPORT_PYTHON, sys.executable)
        command = [python, Path(__file__).with_name("export.py"), name, path]
        export = subprocess.run(command, capture_output=True, text=True)
        if export.returncode != 0:
            cause = export.stderr.strip().rpartition("\n")[2]
            raise RuntimeError(
                f"could not export {name} ({cause}); install the `export` extra, "
                f"or set {EXPORT_PYTHON} to a Python that has it"
            )
    return path
