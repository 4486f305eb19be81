"""Interleaved text, images and video as a training cache that can prove where it came from."""

import lazy_loader

# The public names are those in __init__.pyi. Each is imported on first use, because most of them
# import torch and the command line must not.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
