"""What a PyTorch model will cost before you rent the GPU. Each command is a function here; each flag is a keyword."""

import lazy_loader as _lazy_loader

from dryfit._base.collector import collector_paused as _collector_paused

# The public names are listed in __init__.pyi. Each is imported on first use, so a command loads only its own work.
_load, __dir__, __all__ = _lazy_loader.attach_stub(__name__, __file__)
# An import makes enough objects to start a full collection, which takes longer than the import once torch is loaded.
__getattr__ = _collector_paused()(_load)
