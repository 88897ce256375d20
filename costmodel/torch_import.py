"""Registers costmodel's operator as soon as PyTorch is imported, so that saved graphs that call it can be loaded."""

import importlib
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType

OPERATOR_MODULE = "costmodel.integrations.torch_operator"


class _TorchFinder:
    """Leaves finding PyTorch to the other finders, and adds the registration to its loader."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name != "torch":
            return None
        later_finders = sys.meta_path[sys.meta_path.index(self) + 1 :]
        specs = (finder.find_spec(name, path, target) for finder in later_finders)
        spec = next(filter(None, specs), None)
        if spec is None or spec.loader is None:
            return spec
        execute = spec.loader.exec_module

        def execute_and_register(module: ModuleType) -> None:
            execute(module)
            if module.__name__ == name:  # a loader may serve other modules too
                importlib.import_module(OPERATOR_MODULE)

        spec.loader.exec_module = execute_and_register  # type: ignore[method-assign]
        return spec


if sys.modules.get("torch"):
    importlib.import_module(OPERATOR_MODULE)
else:
    sys.meta_path.insert(0, _TorchFinder())
