"""Train and test image models under JPEG, blur and noise."""

import lazy_loader

__version__ = "0.1.0"

# The names in __init__.pyi are imported on first use, so that `--help` does not import torch.
__getattr__, __dir__, _public_names = lazy_loader.attach_stub(__name__, __file__)
__all__ = [name for name in _public_names if name != "fn"]  # `fn` needs DALI, which is for Linux only
