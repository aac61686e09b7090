"""A worker's main program: calls the methods of one `Subject` as its parent asks."""

import sys
from multiprocessing.connection import Connection

from nxrt.system.processes import become_worker
from nxrt.tools.bench.subject import Subject


def serve(parent: Connection) -> None:
    become_worker()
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
