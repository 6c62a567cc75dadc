"""`ReplayBuffer`, what it returns, and what wraps it."""

from pertools.buffer.batch import Batch
from pertools.buffer.buffer import ReplayBuffer
from pertools.buffer.laber import LaBER

__all__ = ["Batch", "LaBER", "ReplayBuffer"]
