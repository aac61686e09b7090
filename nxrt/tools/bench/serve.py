"""A worker's main program: calls the methods of one `Subject` as its parent asks."""

import ctypes
import signal
import sys
from multiprocessing.connection import Connection

from nxrt.tools.bench.subject import Subject

_PR_SET_PDEATHSIG = 1


def _die_with_parent() -> None:
    # A stopped process notices no closed pipe and handles no signal: only SIGKILL ends it.
    libc = ctypes.CDLL(None, use_errno=True)
    if libc.prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL)) != 0:
        raise OSError(ctypes.get_errno(), "prctl(PR_SET_PDEATHSIG) failed")


def serve(parent: Connection) -> None:
    _die_with_parent()
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent gets Ctrl-C too, and ends us.
    subject = Subject()
    while True:
        try:
            method, arguments, keywords = parent.recv()
            parent.send((None, method(subject, *arguments, **keywords)))
        except (EOFError, BrokenPipeError):
            return
        except Exception as error:
            parent.send((f"{type(error).__name__}: {error}", None))


if __name__ == "__main__":
    serve(Connection(int(sys.argv[1])))
