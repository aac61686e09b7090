"""NVIDIA's packages in releases that do not fit each other, or the driver."""

import pytest

from nxrt.errors import NxrtError
from nxrt.jit.cuda import toolkit
from tests.cuda.test_processes import PRELUDE, python

assembler = pytest.importorskip("nxrt.jit.cuda.assembler", reason="it needs the cuda extra")
assemble = assembler.assemble


def ptx(nvvm, version, body="ret;"):
    return f"""// Cuda compilation tools, release {nvvm}, V{nvvm}.1
.version {version}
.target sm_75
.address_size 64
.visible .entry kernel() {{ {body} }}
"""


def test_ptx_from_a_newer_nvvm_assembles():
    assert assemble(ptx("99.1", "99.1"), (8, 0)).startswith(b"\x7fELF")


@pytest.mark.parametrize(
    ("linker", "nvvm", "message"),
    [
        ((13, 0), "13.5", r"nvjitlink 13.0 .* nvidia-nvvm 13.5: .* 'nvidia-nvjitlink>=13.5'"),
        ((12, 8), "13.0", r"nvjitlink-cu12 12.8 .* nvidia-nvvm 13.0: .* 'nvidia-nvjitlink>=13.0'"),
        ((12, 8), "12.9", r"-cu12 12.8 .* nvidia-cuda-nvcc-cu12 12.9: .*nvjitlink-cu12>=12.9'"),
        ((13, 5), "13.5", r"nvjitlink 13.5 cannot assemble a kernel for sm_80\. "),
    ],
)
def test_an_unknown_instruction_names_both_packages(linker, nvvm, message, monkeypatch):
    monkeypatch.setattr(assembler.nvjitlink, "version", lambda: linker)
    with pytest.raises(NxrtError, match=f"(?s){message}.*novel"):
        assemble(ptx(nvvm, "99.1", "novel;"), (8, 0))


def test_a_gpu_that_is_newer_than_the_assembler():
    with pytest.raises(NxrtError, match=r"for sm_990\. .* `pip install -U nvidia-nvjitlink"):
        assemble(ptx("12.0", "8.0"), (99, 0))


@pytest.mark.parametrize(
    ("installed", "culprit"),
    [
        ({"cuda-bindings": "12.9.1", "nvidia-nvjitlink-cu12": "12.9.86"}, None),
        ({"cuda-bindings": "13.0.3"}, "cuda-bindings"),
        ({"cuda-bindings": "12.9.1", "nvidia-nvjitlink": "13.0.3"}, "nvidia-nvjitlink"),
    ],
)
def test_a_driver_must_be_of_the_assemblers_major_version(installed, culprit, monkeypatch):
    monkeypatch.setattr(toolkit, "releases", lambda: installed)
    toolkit.require_driver(13 if culprit else 12, 0)
    if culprit:
        with pytest.raises(NxrtError, match=f"12.9, .* {culprit} 13.0.3: .*uninstall {culprit}`"):
            toolkit.require_driver(12, 9)


@pytest.mark.slow
def test_a_cuda_core_that_refuses_its_bindings_is_named_and_spares_the_cpu():
    script = f"""import sys; sys.modules["cuda.core"] = None
{PRELUDE}
from nxrt.tools.cli.doctor import examine
print(*(f"{{x.subject}} {{x.status}} {{x.detail}}" for x in examine()), sep="\\n")
nxrt.session(model, device="cuda")
"""
    result = python("-c", script, NUMBA_ENABLE_CUDASIM="1")
    core, bindings = (toolkit.releases()[f"cuda-{name}"] for name in ("core", "bindings"))
    message = (
        f"cuda-core {core} does not work with cuda-bindings {bindings}: "
        f"run `pip install 'cuda-core[cu{bindings[:2]}]' 'cuda-bindings=={bindings}'`"
    )
    assert "Test run ok" in result.stdout
    assert f"CUDA compiler missing {message}" in result.stdout
    assert message in result.stderr.splitlines()[-1]
