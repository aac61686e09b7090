"""The models that users hand to the tools."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, TypeAlias

if TYPE_CHECKING:
    import onnx

Model: TypeAlias = "str | os.PathLike[str] | bytes | onnx.ModelProto"


def model_name(model: Model) -> str:
    if isinstance(model, str | os.PathLike):
        return os.path.basename(os.fsdecode(model))
    name = getattr(getattr(model, "graph", None), "name", "")
    return name if name and isinstance(name, str) else "a model"
