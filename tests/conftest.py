import pytest

from nxrt.compiler import passes
from nxrt.epcontext import fingerprints
from tests.compiler.verifier import verify

passes.watchers.append(verify)
fingerprints.FEWEST_NODES = 80  # Small graphs then meet the verifier in every run.


@pytest.fixture
def spare_adders(monkeypatch):
    """Winograd's inner product is used even where the CPU would not gain, and from 8 rows."""
    monkeypatch.setattr("nxrt.compiler.cpu.gemm.inner_product._LEAST_ROWS", 8)
    monkeypatch.setattr("nxrt.target.host_has_spare_adders", lambda: True)


@pytest.fixture
def int16_on_any_cpu(monkeypatch):
    """`precision=i16` takes effect even where the CPU would not gain, and for the same layers."""
    speed = property(lambda cpu: 1.5 if cpu.precision == "i16" else 1)
    monkeypatch.setattr("nxrt.target.Target.int16_speed", speed)
