"""Gradient rules and lowerings, a file per operator family. Each needs a case in tests/autodiff/cases."""

import importlib
import pkgutil

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")
