"""ONNX ops written in primitives, one module a family. Importing a module registers its ops."""

import importlib
import pkgutil

for _module in pkgutil.walk_packages(__path__, f"{__name__}."):
    importlib.import_module(_module.name)
