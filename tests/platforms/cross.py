"""A pytest plugin for an emulated Python: a native one, `$NATIVE_PYTHON`, compiles its kernels.

Numba and LLVM are many times slower under emulation. Everything else stays in the emulator.
"""

import os
import pickle
import subprocess
import sys
import threading
from unittest import mock

import pytest

from nxrt.jit import cache


@pytest.fixture(scope="session", autouse=True)
def native_compiler():
    command, lock = (
        [os.environ["NATIVE_PYTHON"], "-E", "-m", "tests.platforms.cross"],
        threading.Lock(),
    )
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as server:

        def compile_natively(*arguments):
            with lock:
                _send(arguments, server.stdin)
                answer = pickle.load(server.stdout)
            if isinstance(answer, str):
                raise RuntimeError(answer)
            return answer

        here = mock.patch.dict(os.environ, NXRT_COMPILE_WORKERS="0")
        with here, mock.patch.object(cache, "_compile", compile_natively):
            yield


def _send(message, pipe):
    pickle.dump(message, pipe)
    pipe.flush()


def _serve():
    while sys.stdin.buffer.peek():
        arguments = pickle.load(sys.stdin.buffer)
        try:
            _send(cache._compile(*arguments), sys.stdout.buffer)
        except Exception as error:
            _send(repr(error), sys.stdout.buffer)


if __name__ == "__main__":
    _serve()
