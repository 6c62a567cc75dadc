"""`ReplayBuffer`, what it returns, and what wraps it."""

from pertools.buffer.batch import Batch
from pertools.buffer.buffer import ReplayBuffer
from pertools.buffer.laber import LaBER
from pertools.buffer.mix import Mix

__all__ = ["Batch", "LaBER", "Mix", "ReplayBuffer"]
