"""Items by slot. Nothing here knows of priorities.

A `Store` has a `Layout`, and packed rows that the sampler's kernels write and gather. A field that
lives elsewhere belongs to a `Backend`.
"""

from pertools.storage.fields import Field
from pertools.storage.layout import Layout, leaves_under
from pertools.storage.parts import Device, Disk, Finite, Frames, Objects, Storage
from pertools.storage.store import Store
from pertools.storage.structure import Structure, map_leaves
