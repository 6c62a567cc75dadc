"""Shapes that stored steps are given when they are read: `sample(n, view=...)`.

A buffer calls a view's `check` before the draw, and then the reader that this returns.
"""

from pertools.views.hindsight import Hindsight
from pertools.views.nstep import NStep
from pertools.views.window import Window

__all__ = ["Hindsight", "NStep", "Window"]
