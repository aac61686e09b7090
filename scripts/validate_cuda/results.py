"""Prints each result as it comes, and keeps a file that is true at whatever moment the run dies."""

import json
import os
import threading
from collections.abc import Iterable
from pathlib import Path
from typing import Any

PASSED, FAILED, NOT_RUN = "passed", "FAILED", "not run"
REHEARSED = "rehearsed"
"""Stands for `PASSED` on the mock."""


class Results:
    def __init__(self, path: Path, names: Iterable[str], is_mock: bool) -> None:
        self.path, self.log_path = path, path.with_suffix(".log")
        self._is_mock, self._lock = is_mock, threading.Lock()
        self._checks: dict[str, dict[str, Any]] = {
            name: {"status": NOT_RUN, "text": "the run ended before it", "parts": []}
            for name in names
        }
        self._ended: set[str] = set()
        self._save("unvalidated: the run did not finish")

    def names_with(self, *statuses: str) -> list[str]:
        return [name for name, check in self._checks.items() if check["status"] in statuses]

    def has_ended_badly(self, name: str) -> bool:
        return name in self._ended and name in self.names_with(FAILED, NOT_RUN)

    def log(self, name: str, line: str) -> None:
        with self._lock, self.log_path.open("a", encoding="utf-8") as file:
            print(f"[{name}] {line}", file=file)

    def start(self, name: str) -> None:
        with self._lock:
            self._checks[name]["text"] = "the run ended during it"
            self._save()

    def add(self, name: str, part: str, status: str, text: str, **figures: Any) -> None:
        with self._lock:
            entry = {"name": part, "status": self._shown(status), "text": text, **figures}
            self._checks[name]["parts"].append(entry)
            if status == FAILED:
                self._checks[name]["status"] = FAILED
            self._save()
            self._print(f"  {name}, {part}: {entry['status']}: {text}")

    def finish(self, name: str, status: str, text: str) -> None:
        """A check is no better than the worst of its parts."""
        with self._lock:
            check = self._checks[name]
            found = {status, *(part["status"] for part in check["parts"])}
            worst = next((x for x in (FAILED, NOT_RUN) if x in found), PASSED)
            check |= {"status": self._shown(worst), "text": text}
            self._ended.add(name)
            self._save()
            self._print(f"{name}: {check['status']}: {text}")

    def conclude(self, is_every_check: bool) -> int:
        """Gives the exit status."""
        if failed := self.names_with(FAILED):
            status, verdict = 1, f"{FAILED}: {' '.join(failed)}"
        elif self._is_mock:
            status, verdict = 2, "unvalidated: a rehearsal on the mock says nothing of a GPU"
        elif self.names_with(NOT_RUN):
            status, verdict = 2, "unvalidated: a check could not run"
        else:
            status, verdict = 0, "validated" if is_every_check else "the chosen checks passed"
        self._save(verdict)
        if missed := self.names_with(NOT_RUN):
            self._print(f"{NOT_RUN}: {' '.join(missed)}")
        self._print(f"results in {self.path}, output in {self.log_path.name}")
        self._print(verdict)
        return status

    def _shown(self, status: str) -> str:
        return REHEARSED if self._is_mock and status == PASSED else status

    def _print(self, line: str) -> None:
        print("[mock] " * self._is_mock + line, flush=True)

    def _save(self, verdict: str | None = None) -> None:
        self._verdict = verdict or self._verdict
        content = {"verdict": self._verdict, "mock": self._is_mock, "checks": self._checks}
        with (draft := self.path.with_suffix(".tmp")).open("w") as file:
            json.dump(content, file, indent=1)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(self.path)
