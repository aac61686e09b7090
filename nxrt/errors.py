"""The exceptions that pass between nxrt's layers."""


class NxrtError(Exception):
    """A failure whose message is complete: users see it without a traceback."""


class Decline(NxrtError):
    """A node does not lower. The message is the reason."""


class ShapeError(Decline):
    """Shapes or control values break an op's rule."""


class Malformed(NxrtError):
    """A node that no provider may run, such as a tree with a cycle. No session is created."""
