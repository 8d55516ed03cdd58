"""What a PyTorch model will cost before you rent the GPU. Each command is a function here; each flag is a keyword."""

import lazy_loader as _lazy_loader

# The public names are listed in __init__.pyi. Each is imported on first use, so a command loads only its own work.
__getattr__, __dir__, __all__ = _lazy_loader.attach_stub(__name__, __file__)
