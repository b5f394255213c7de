"""Import the object that a user names as `file.py:name` or `package.module:name`.

A file and the sibling modules that it imports are loaded into a private package, which is created
again for each use. Two files that each import their own `net.py` therefore get different modules,
even if they import it later, inside a function.
"""

import builtins
import collections
import contextlib
import functools
import hashlib
import importlib
import importlib.util
import os
import sys
import types
from collections.abc import Iterator, Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from typing import Any

from uapjax.errors import InputError

_PACKAGE_PREFIX = "_user_"


class _PrivatePackage(types.ModuleType):
    """Contains a user's file and its local modules.

    A module is local if it is in the file's directory, or in a project directory that the file
    adds to `sys.path`. `__path__` lists those directories.
    """

    def __init__(self, file_path: Path) -> None:
        super().__init__(_PACKAGE_PREFIX + hashlib.sha256(bytes(file_path)).hexdigest()[:12])
        self.__spec__ = ModuleSpec(self.__name__, None, is_package=True)
        self.__path__ = [str(file_path.parent)]
        self._project_directory = file_path.resolve().parent.parent
        self._original_sys_path: list[str] | None = None  # set only inside `extend_sys_path`

    def __call__(
        self,
        name: str,
        globals: Any = None,
        locals: Any = None,
        fromlist: Sequence[str] = (),
        level: int = 0,
    ) -> Any:
        """Act as `__import__` for this package's modules: redirect local names into the package."""
        top_name = name.partition(".")[0]
        if level or not self._is_local_module(top_name):
            return builtins.__import__(name, globals, locals, fromlist, level)
        module = builtins.__import__(f"{self.__name__}.{name}", globals, locals, fromlist)
        return module if fromlist else sys.modules[f"{self.__name__}.{top_name}"]

    def _is_local_module(self, name: str) -> bool:
        """Return whether `import name` refers to a local module that is not imported globally."""
        self._update_search_path()
        spec = PathFinder.find_spec(name, self.__path__)
        if spec is None or name == "uapjax" or name in sys.stdlib_module_names:
            return False
        global_module = sys.modules.get(name)
        if spec.origin:
            return getattr(global_module, "__file__", None) != spec.origin
        # An installed library takes precedence over a directory that has no __init__.py.
        library_spec = getattr(global_module, "__spec__", None) or importlib.util.find_spec(name)
        has_source = (any(Path(directory, name).rglob("*.py")) for directory in self.__path__)
        return not (library_spec and library_spec.origin) and any(has_source)

    def _list_added_directories(self) -> list[str]:
        """Return the new entries of `sys.path` that are in the project, except site-packages."""
        added = collections.Counter(sys.path) - collections.Counter(self._original_sys_path)
        return [
            entry
            for entry in added.elements()
            if Path(entry).resolve().is_relative_to(self._project_directory)
            and ("-packages" not in str(entry) or entry in self.__path__)
        ]

    def _update_search_path(self) -> None:
        """Prepend to `__path__` the directories that the running file has added to `sys.path`."""
        if self._original_sys_path is not None:
            added_directories = map(os.path.abspath, self._list_added_directories())
            self.__path__ = list(dict.fromkeys([*added_directories, *self.__path__]))

    def _is_loaded_from_search_path(self, module: Any) -> bool:
        attributes = getattr(module, "__dict__", {})  # `getattr` could trigger a lazy import
        locations = attributes.get("__path__") or [attributes.get("__file__")]
        return all(path and os.path.dirname(path) in self.__path__ for path in locations)

    @contextlib.contextmanager
    def extend_sys_path(self) -> Iterator[None]:
        """Put the file's directory on `sys.path`, and on exit unload the local modules it exposed.

        Libraries such as pickle and Hydra import local modules by their global names.
        """
        original_module_names = set(sys.modules)
        self._original_sys_path = list(sys.path)
        sys.path.insert(0, self.__path__[0])
        importlib.invalidate_caches()
        try:
            yield
        finally:
            self._update_search_path()
            for name in set(sys.modules) - original_module_names:
                is_global_name = "." not in name and not name.startswith(_PACKAGE_PREFIX)
                if is_global_name and self._is_loaded_from_search_path(sys.modules[name]):
                    _unload_package(name)
            for directory in self._list_added_directories():
                sys.path.remove(directory)
            self._original_sys_path = None


class _PrivateLoader(SourceFileLoader):
    """Runs a module with its private package as `__import__`.

    It always compiles the source, because the bytecode cache misses an edit within one second.
    """

    def exec_module(self, module: types.ModuleType) -> None:
        package = sys.modules[self.name.partition(".")[0]]
        vars(module)["__builtins__"] = vars(builtins) | {"__import__": package}
        exec(self.source_to_code(self.get_data(self.path), self.path), vars(module))


class _PrivateFinder:
    """A `sys.meta_path` finder that gives the modules of private packages a `_PrivateLoader`."""

    @staticmethod
    def find_spec(name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name.startswith(_PACKAGE_PREFIX) else None
        if spec and spec.origin and isinstance(spec.loader, SourceFileLoader):
            spec.loader = _PrivateLoader(name, spec.origin)
        return spec


def _unload_package(top_name: str) -> None:
    for name in [name for name in sys.modules if name.partition(".")[0] == top_name]:
        del sys.modules[name]


@contextlib.contextmanager
def _import_module(location: str) -> Iterator[types.ModuleType]:
    """Yield the module `package.module`, or run `file.py` in a new private package."""
    if not location.endswith(".py"):
        if "" not in sys.path:
            sys.path.append("")  # An installed command does not search the working directory.
        yield importlib.import_module(location)
        return
    if _PrivateFinder not in sys.meta_path:
        sys.meta_path.insert(0, _PrivateFinder)
    path = Path(location).expanduser().absolute()
    package = _PrivatePackage(path)
    _unload_package(package.__name__)
    sys.modules[package.__name__] = package
    loader = _PrivateLoader(f"{package.__name__}.{path.stem.replace('.', '_')}", str(path))
    spec: Any = importlib.util.spec_from_file_location(loader.name, path, loader=loader)
    module = sys.modules[loader.name] = importlib.util.module_from_spec(spec)
    with package.extend_sys_path():
        loader.exec_module(module)
        yield module


@contextlib.contextmanager
def import_object(reference: str) -> Iterator[Any]:
    """Yield the object that `reference` names. A file is run again on every call.

    An exception from the import or from the `with` block is re-raised as an `InputError`.
    """
    location, _, attribute_path = reference.rpartition(":")
    attribute_names = attribute_path.split(".")
    try:
        with _import_module(location) as module:
            if not hasattr(module, attribute_names[0]):
                raise InputError(f"{location} has no attribute {attribute_names[0]!r}")
            yield functools.reduce(getattr, attribute_names, module)
    except InputError:
        raise
    except Exception as error:
        reason = " ".join(str(error).split())
        raise InputError(f"{reference} failed: {type(error).__name__}: {reason}") from error
