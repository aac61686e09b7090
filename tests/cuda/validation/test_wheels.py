"""Which wheels are taken along, and which of them are used."""

import json
import os
import random
import subprocess
import sys
import zipfile

import numpy as np
from packaging.requirements import Requirement

from scripts.validate_cuda import prepare, requirements
from scripts.validate_cuda.supply import Supply


def wheel(folder, name, version="1.0", needs=(), tag="py3-none-any", files=()):
    folder.mkdir(exist_ok=True)
    lines = [f"Name: {name}", f"Version: {version}", *(f"Requires-Dist: {x}" for x in needs)]
    with zipfile.ZipFile(folder / f"{name}-{version}-{tag}.whl", "w") as archive:
        archive.writestr(f"{name}-{version}.dist-info/METADATA", "\n".join(lines))
        for path, content in {f"{name}.py": "", **dict(files)}.items():
            archive.writestr(path, content)


def require(supply, *texts):
    return supply.require(map(Requirement, texts))


def test_only_what_is_lacking_or_refused_is_taken(tmp_path):
    wheel(tmp_path, "numpy", "99")
    wheel(tmp_path, "onnx", "99")
    wheel(tmp_path, "lacking", needs=["onnx>=99", "numpy", "unwanted; extra == 'test'"])
    supply = Supply(tmp_path)
    assert require(supply, "numpy>=2", "onnx", "lacking") == []
    assert set(supply.taken) == {"lacking", "onnx"}


def test_each_unmet_requirement_has_its_reason(tmp_path):
    wheel(tmp_path, "old")
    wheel(tmp_path, "foreign", tag="cp27-cp27m-win32")
    (tmp_path / requirements.LEFT_OUT).write_text(json.dumps({"numpy": "it is too large"}))
    large, old, foreign, absent = require(
        Supply(tmp_path), "numpy<1", "old>=2", "foreign", "absent"
    )
    assert large == f"numpy<1 is needed, this machine has {np.__version__}, and it is too large"
    assert old.endswith("has none, and its wheel is of 1.0")
    assert "win32.whl is not for Python 3." in foreign
    assert absent.endswith("run python -m scripts.validate_cuda.prepare")


def test_other_processes_see_the_wheels_and_run_their_pth_files(tmp_path):
    wheel(tmp_path, "hooked", files={"hook.pth": "import hooked\n"})
    supply = Supply(tmp_path)
    require(supply, "hooked")
    supply.unpack(tmp_path / "site")
    command = sys.executable, "-c", "import sys; sys.modules['hooked']"
    subprocess.run(command, env=os.environ | {"PYTHONPATH": str(tmp_path / "site")}, check=True)


def test_pinned_wheels_come_first_and_the_limit_holds(tmp_path):
    downloads, folder, noise = tmp_path / "downloads", tmp_path / "kept", random.Random(0).randbytes
    wheel(folder, "stale")
    wheel(downloads, "packable", files={"data": bytes(90_000)})
    for name, size in {"pinned": 45_000, "huge": 300_000, "small": 20_000, "next": 40_000}.items():
        wheel(downloads, name, files={"data": noise(size)})
    left_out = prepare.keep(downloads, folder, {"packable", "pinned", "huge"}, room=100_000)
    assert set(left_out) == {"huge", "next"}
    assert sum(x.stat().st_size for x in folder.glob("*.whl")) <= 100_000
    supply = Supply(folder)
    [huge, _] = require(supply, "pinned", "small", "packable", "huge", "stale")
    assert "its wheel takes 0.3 MiB" in huge
    supply.unpack(tmp_path / "site")
    assert (tmp_path / "site/data").read_bytes() == bytes(90_000)
