"""An ONNX Runtime plugin execution provider written in Python, on Numba kernels."""

from nxrt._session import get_ep_name, get_ep_names, get_library_path, register, session, unregister
from nxrt._version import VERSION

__version__ = VERSION

__all__ = [
    "__version__",
    "get_ep_name",
    "get_ep_names",
    "get_library_path",
    "register",
    "session",
    "unregister",
]
