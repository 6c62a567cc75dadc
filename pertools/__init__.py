"""Exact, fast prioritized experience replay, with tools to record, ablate and audit it."""

import lazy_loader

from pertools import _moved

__version__ = "0.3.0"

_moved.register()

# The names of __init__.pyi load on first use, so that an import costs neither Numba nor pandas.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
