"""Python runs a copy of this file at the start of each of the script's processes, since it is first on PYTHONPATH."""

import os
import sys
from importlib.machinery import PathFinder
from importlib.util import module_from_spec, spec_from_file_location

_PACKAGE = "dryfit._containment"


def _run(spec):  # type: ignore[no-untyped-def]
    module = sys.modules[spec.name] = module_from_spec(spec)
    spec.loader.exec_module(module)


def _start() -> None:
    folder = os.path.dirname(os.path.abspath(__file__))
    try:
        # Loading the package by its path skips dryfit's own imports, and works in an environment that lacks dryfit.
        _run(spec_from_file_location(_PACKAGE, os.readlink(folder + "/package") + "/__init__.py"))
        from dryfit._containment.startup import start

        start(os.path.dirname(folder))
    except Exception as error:  # Python would print this and go on, with nothing protected
        print(f"dryfit cannot protect your files from {sys.executable}, so it was stopped: {error!r}", file=sys.stderr)
        os._exit(1)
    sys.path[:] = [entry for entry in sys.path if entry != folder]
    users_own = PathFinder.find_spec("sitecustomize")
    if users_own is not None:
        _run(users_own)


if __name__ == "sitecustomize":
    _start()
