"""What `test_wine` runs in a Python for Windows. Its argument is a folder of models and feeds."""

import pickle
import sys
from pathlib import Path

from nxrt.jit import store
from nxrt.tools.bench.accuracy import relative_error
from tests.support import nxrt_session, on_ort

if __name__ == "__main__":
    assert sys.platform == "win32" and not store.summary().entries
    for path in sorted(Path(sys.argv[1]).glob("*.onnx")):
        feeds, on_linux = pickle.loads(path.with_suffix(".pickle").read_bytes())
        results = nxrt_session(path, optimize=True).run(None, feeds)
        assert relative_error(results, on_linux) < 1e-5
        assert relative_error(results, on_ort(path, feeds)) < 1e-5
        print(path.stem)
