"""What a check gets in its child: the options, and the means to report each of its parts."""

import json
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import IO, Any

from scripts.validate_cuda.results import FAILED, NOT_RUN, PASSED


class Unavailable(Exception):
    """The machine lacks something, so a part is not run."""


@dataclass(frozen=True)
class Job:
    reports: IO[str]
    is_mock: bool
    test_filter: str
    """For pytest's `-k`."""

    def report(self, part: str, passed: bool, text: str, **figures: Any) -> None:
        """`figures` go only to the file."""
        self._send(part, PASSED if passed else FAILED, text, **figures)

    @contextmanager
    def attempting(self, part: str) -> Iterator[None]:
        """Reports an exception as the result of `part`, and lets the check go on."""
        try:
            yield
        except Unavailable as error:
            self._send(part, NOT_RUN, str(error))
        except Exception as error:
            traceback.print_exc()
            self._send(part, FAILED, " ".join(f"{type(error).__name__}: {error}".split())[:600])

    def _send(self, part: str, status: str, text: str, **figures: Any) -> None:
        line = json.dumps({"part": part, "status": status, "text": text, **figures})
        print(line, file=self.reports, flush=True)
