"""Python imports this at start under `deepspeed-ext run`. It loads nothing until the process imports DeepSpeed."""

import os
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType

_WATCHED = ("deepspeed", "deepspeed_ext")


class _PatchAfterImport:
    """Waits for the outermost import of either package, because each needs the other whole."""

    depth = 0

    def find_spec(self, name: str, path: "Sequence[str] | None" = None, target: object = None) -> "ModuleSpec | None":
        if self.depth or name.partition(".")[0] not in _WATCHED:
            return None
        others = (finder.find_spec(name, path) for finder in sys.meta_path if finder is not self)
        if (spec := next(filter(None, others), None)) is None or spec.loader is None:
            return spec
        execute = spec.loader.exec_module

        def execute_and_patch(module: ModuleType) -> None:
            self.depth += 1
            try:
                execute(module)
                if "deepspeed" in sys.modules and self in sys.meta_path:
                    sys.meta_path.remove(self)
                    __import__("deepspeed_ext").patch()
                    __import__("deepspeed_ext.run.exports").run.exports.keep_our_exports()
            finally:
                self.depth -= 1

        spec.loader.exec_module = execute_and_patch  # type: ignore[method-assign]
        return spec


def _run_the_users_own() -> None:
    ours = __file__.rpartition("/")[0]
    spec = PathFinder.find_spec("sitecustomize", [folder for folder in sys.path if folder != ours])
    if spec is not None and spec.loader is not None:
        from importlib.util import module_from_spec

        module = sys.modules["sitecustomize"] = module_from_spec(spec)
        spec.loader.exec_module(module)


if os.environ.get("PYTHON_DEEPSPEED_EXT_RUN"):  # a copy of PYTHONPATH can outlive the command
    sys.meta_path.insert(0, _PatchAfterImport())
_run_the_users_own()
