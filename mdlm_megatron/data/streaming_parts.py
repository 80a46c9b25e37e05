"""Imports single modules of `streaming` without the rest of it.

Its `__init__` brings transformers, torchvision and sklearn, which we never use. They cost each rank seconds, and
sklearn a semaphore that stays in /dev/shm when the job is killed.
"""

import sys
import threading
from functools import cache
from importlib import import_module, util
from types import ModuleType

_HEAVY = ("streaming", "streaming.base")
_lock = threading.Lock()


@cache
def streaming_part(name: str) -> ModuleType:
    """`streaming.base.<name>`. A later `import streaming` still gives the whole package."""
    with _lock:
        if "streaming" in sys.modules:  # then downloaders that the user has registered count
            return import_module(f"streaming.base.{name}")
        try:
            for package in _HEAVY:
                if not (spec := util.find_spec(package)):
                    raise ModuleNotFoundError(f"No module named {package!r}", name=package)
                sys.modules[package] = util.module_from_spec(spec)  # it has its path, and has not been run
            import_module("streaming.base.format")  # the rest import each other in a circle, which works from here
            return import_module(f"streaming.base.{name}")
        finally:
            for loaded in [loaded for loaded in list(sys.modules) if loaded.partition(".")[0] == "streaming"]:
                del sys.modules[loaded]
