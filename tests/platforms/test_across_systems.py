"""Linux and Windows, under Wine, open each other's compiled models and share a cache folder."""

import os
import platform
import sys
from pathlib import Path

import numpy as np
import pytest

import nxrt
from nxrt import target
from nxrt.epcontext import fingerprints
from nxrt.jit import loader
from tests import support
from tests.epcontext import models
from tests.platforms import guests, windows
from tests.platforms.marks import only_on_linux

MODEL = support.parse(
    "g (float[N] x) => (float[N] y) { a = Mul(x, k) y = my.Halve(a) }", k=np.float32(6)
)
MODEL.opset_import.add(domain="my", version=1)


def halve(x):
    return x / 2


def visit(folder):
    """Compiles the model as this system, and runs every system's. Prints each verdict."""
    fingerprints.FEWEST_NODES, loaded, load_all = 0, [], loader.load_all
    loader.load_all = lambda codes: loaded.extend(codes.values()) or load_all(codes)
    nxrt.elementwise("my", "Halve")(halve)
    here, x = target.host().abi.system, support.random(37)
    plain = support.parse("g (float[N] x) => (float[N] y) { y = Neg(x) }")
    support.check(plain, {"x": x})  # Its plan is cached.
    nxrt.compile(MODEL, folder / f"{here} é 型.onnx", strict=True)
    for path in sorted(folder.glob("*.onnx")):
        for stored_code in "trusted", "use":
            found = models.load(path, stored_code=stored_code).run(None, {"x": x})
            support.assert_close(found, [3 * x])
        print(path.name.split()[0], nxrt.compatibility(path))
        if not path.name.startswith(here):
            archive = path.with_name(f"{path.stem}_nxrt.bin").read_bytes()
            assert loaded and not any(code in archive for code in loaded)


@pytest.mark.slow
@only_on_linux("it starts Wine")
@pytest.mark.skipif(platform.machine() != "x86_64", reason="Wine is set up for x86")
def test_each_system_compiles_the_others_model_from_its_source(tmp_path):
    def on(command, environment, drive):
        folders = {f"NXRT_{x}_DIR": f"{drive}{tmp_path}/{x}" for x in ("CACHE", "CONFIG")}
        arguments = "-m", __name__, f"{drive}{tmp_path}"
        return guests.assert_succeeds([*command, *arguments], environment | folders)

    linux = [sys.executable], dict(os.environ), ""
    on(*linux)
    found = on(*windows.python_command(), "Z:"), on(*linux)
    for output, (here, other) in zip(
        found, [("windows", "linux"), ("linux", "windows")], strict=True
    ):
        assert f"{here} optimal" in output
        assert f"{other} prefer recompilation: it holds code for x86-64" in output
        assert f"on {other}, which cannot run on {here}" in output


if __name__ == "__main__":
    visit(Path(sys.argv[1]))
