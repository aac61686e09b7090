"""Marks for tests that an older ONNX Runtime cannot load."""

import pytest

from tests.support import ORT_RELEASE

HAS_RECENT_SCHEMAS = ORT_RELEASE >= 32
recent_schema = pytest.mark.skipif(not HAS_RECENT_SCHEMAS, reason="this schema is that of ORT 1.32")
