"""Universal adversarial perturbations in JAX.

`__init__.pyi` lists the public names. Each is imported on first use, so `import uapjax` and
`uapjax --help` do not import JAX.
"""

import sys
import types
from importlib.machinery import ModuleSpec
from typing import Any

import lazy_loader

__version__ = "0.3.0"

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)


class _AliasImporter:
    """Imports a nested module by its public name, as in `from uapjax.losses import margin`."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        package, _, attribute = name.rpartition(".")
        is_public = package == __name__ and attribute in __all__
        if is_public and isinstance(__getattr__(attribute), types.ModuleType):
            return ModuleSpec(name, self)  # type: ignore[arg-type]
        return None

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: types.ModuleType) -> None:
        sys.modules[module.__name__] = __getattr__(module.__name__.rpartition(".")[2])


sys.meta_path.append(_AliasImporter())
