"""The order of a GPU's work. Nothing runs until CUDA's rules say that it must have run."""

from collections import deque
from typing import NamedTuple


class Stream:
    def __init__(self, is_blocking):
        self.is_blocking = is_blocking
        self.pending = deque()
        """Each action, with the marks that it waits for."""
        self.added = 0

    def end(self):
        return Mark(self, self.added)


class Mark(NamedTuple):
    """The point in a stream that follows its first `count` actions."""

    stream: Stream
    count: int

    def reach(self):
        stream = self.stream
        while stream.added - len(stream.pending) < self.count:
            action, earlier = stream.pending.popleft()
            for mark in earlier:
                mark.reach()
            action()


class Streams:
    """Those of one context. The legacy default stream and the blocking ones wait for each other."""

    def __init__(self):
        self.default = Stream(is_blocking=False)
        self._all = [self.default]

    @property
    def are_idle(self):
        return not any(stream.pending for stream in self._all)

    def create(self, is_blocking):
        self._all.append(stream := Stream(is_blocking))
        return stream

    def add(self, stream, action):
        if stream is self.default:
            earlier = [other.end() for other in self._all if other.is_blocking]
        else:
            earlier = [self.default.end()] * stream.is_blocking
        stream.pending.append((action, earlier))
        stream.added += 1

    def finish(self):
        for stream in reversed(self._all):
            stream.end().reach()

    def discard(self):
        for stream in self._all:
            stream.pending.clear()
