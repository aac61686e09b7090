"""Carries a message from a user's kernel, on any thread, to the run that it fails.

A kernel can only return an error code. Ours return the index of a fixed message. A user's
kernel stores its message here, and returns the code that `post` gives it.
"""

from __future__ import annotations

import itertools

_KEPT = 4096
"""Several threads of a run may fail at once, and only one message is ever collected."""

_FIRST_TICKET = 1 << 32

_tickets = itertools.count(_FIRST_TICKET)
_messages: dict[int, str] = {}


def post(message: str) -> int:
    """Stores a message, and gives the error code under which `message_for` finds it."""
    ticket = next(_tickets)
    _messages[ticket] = message
    _messages.pop(ticket - _KEPT, None)
    return ticket


def message_for(code: int, fixed: tuple[str, ...]) -> str:
    if code < 0:
        return "out of memory for a thread's scratch space"
    if code < _FIRST_TICKET:
        return fixed[code - 1]
    return f"{fixed[0]}: {_messages.pop(code, 'its message was lost')}"
