"""The libraries whose versions can change a trace or a measurement."""

import sys

LIBRARIES = ("torch", "transformers", "timm", "torchvision", "peft", "diffusers")


def imported_versions() -> dict[str, str]:
    return {name: str(sys.modules[name].__version__) for name in LIBRARIES if sys.modules.get(name)}
