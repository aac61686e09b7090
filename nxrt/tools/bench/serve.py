"""A worker's main program: calls the methods of one `Subject` as its parent asks."""

from nxrt.system.workers import become_worker, own_pipe
from nxrt.tools.bench.subject import Subject


def serve() -> None:
    become_worker()
    parent, subject = own_pipe(), Subject()
    while True:
        try:
            method, arguments, keywords = parent.recv()
            parent.send((None, method(subject, *arguments, **keywords)))
        except (EOFError, BrokenPipeError):
            return
        except Exception as error:
            parent.send((f"{type(error).__name__}: {error}", None))


if __name__ == "__main__":
    serve()
