"""Learned cost models, datasets and a kernel tuner for tensor programs.

The names in `__init__.pyi` are the public surface. Every module below this one is internal.
"""

import lazy_loader

from costmodel import forking as _forking  # noqa: F401
from costmodel import torch_import as _torch_import  # noqa: F401

# Each name is imported on first use, so that `import costmodel` and `costmodel --help` stay instant.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
