"""What makes Numba do more than it does alone.

Every private interface of Numba, NumPy and CPython that pertools uses is in this package.
"""

# This tells Numba how to pass structures and spans to an entry.
from pertools.native import cpython  # noqa: F401
