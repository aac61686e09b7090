"""Marks for tests that an older ONNX Runtime cannot load."""

import pytest

from tests.support import ORT_RELEASE

HAS_RECENT_SCHEMAS = ORT_RELEASE >= 32
recent_schema = pytest.mark.skipif(not HAS_RECENT_SCHEMAS, reason="this schema is that of ORT 1.32")
reads_outer_values = pytest.mark.skipif(
    ORT_RELEASE < 27, reason="before 1.27, ORT passes no outer value to a fused body"
)
NEWEST_OPSET = 28 if HAS_RECENT_SCHEMAS else 25
"""ORT 1.24 loads none after 25."""


def needs_opset(opset):
    return pytest.mark.skipif(opset > NEWEST_OPSET, reason=f"ORT 1.24 does not load opset {opset}")


def since_1_32(lack):
    """`lack` is what ORT 1.24 rejects."""
    return pytest.mark.skipif(not HAS_RECENT_SCHEMAS, reason=f"ORT 1.24 has no {lack}")


recent_kernels = pytest.mark.skipif(
    not HAS_RECENT_SCHEMAS,
    reason="nxrt follows ORT 1.32: on odd inputs 1.24 often gives other results, or crashes",
)
