"""Importing from folders that cannot be listed.

Python finds a module by listing each folder on its path. Landlock can let a process read a package
and not list the folder around it, as with an editable install, or a tool beside the configuration.
"""

import os
import sys
from importlib.machinery import ModuleSpec, all_suffixes
from importlib.util import spec_from_file_location
from pathlib import Path
from types import ModuleType


class UnlistedFolder:
    """A path entry finder that tries names, where the usual one reads them."""

    def __init__(self, entry: str) -> None:
        self._folder = Path(entry)
        if _opens(self._folder) or not os.access(self._folder, os.X_OK):
            raise ImportError  # the way to leave an entry to the next hook

    def find_spec(self, name: str, target: ModuleType | None = None) -> ModuleSpec | None:
        stem = self._folder / name.rpartition(".")[2]
        for file in (stem / "__init__.py", *map(stem.with_suffix, all_suffixes())):
            if _opens(file):
                return spec_from_file_location(name, file)
        if not (_opens(stem) and stem.is_dir()):
            return None
        namespace = ModuleSpec(name, None)
        namespace.submodule_search_locations = [str(stem)]
        return namespace


def install() -> None:
    sys.path_hooks.insert(0, UnlistedFolder)
    sys.path_importer_cache.clear()


def _opens(path: Path) -> bool:
    try:
        os.close(os.open(path, os.O_RDONLY | os.O_NONBLOCK))
    except OSError:
        return False
    return True
