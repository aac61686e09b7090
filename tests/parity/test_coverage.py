"""Every op that nxrt lowers is in a sweep, unless ORT offers nothing to compare it with."""

import ast
from pathlib import Path

from onnxruntime.capi.onnxruntime_pybind11_state import get_all_opkernel_def

from nxrt.ops.registry import OPS

TESTED_ELSEWHERE = {
    "Constant": "ORT makes it an initializer before any provider sees it",
    **dict.fromkeys(["If", "Loop", "Scan"], "tests/ops/test_control.py compares whole bodies"),
    **dict.fromkeys(
        ["TreeEnsemble", "TreeEnsembleClassifier", "TreeEnsembleRegressor"],
        "tests/ops/test_trees.py compares random ensembles, on odd rows too",
    ),
    "LabelEncoder": "tests/ops/test_svm.py compares each of its versions",
    **dict.fromkeys(["MoE", "QMoE"], "tests/ops/test_experts.py builds weights that fit"),
}
WITHOUT_A_CPU_KERNEL = {
    "GroupNorm",
    "MatMulBlockQuantizedFp4Weight",
    "MatMulBlockQuantizedFp8Weight",
    "PackedAttention",
    "PackedMultiHeadAttention",
    "PagedAttention",
    "SwiGLU",
}


def swept():
    """The ops that a file of sweeps names, together with their domain if that is not ONNX's."""
    found, here = set(), Path(__file__)
    for path in set(here.parent.glob("test_*.py")) - {here}:
        nodes = ast.walk(ast.parse(path.read_text(encoding="utf-8")))
        strings = {"", *(node.value for node in nodes if isinstance(node, ast.Constant))}
        found |= {key for key in OPS if strings.issuperset(key)}
    return found


def test_every_op_is_in_a_sweep():
    unswept = {name for _, name in OPS.keys() - swept()}
    assert unswept - TESTED_ELSEWHERE.keys() == WITHOUT_A_CPU_KERNEL


def test_ort_has_no_kernel_for_the_exceptions():
    kernels = get_all_opkernel_def()
    on_cpu = {kernel.op_name for kernel in kernels if kernel.provider == "CPUExecutionProvider"}
    assert "Add" in on_cpu
    assert not on_cpu & WITHOUT_A_CPU_KERNEL
