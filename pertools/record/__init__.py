"""The recorder, and the statistics behind its tables."""

from pertools.record.recorder import Recorder
from pertools.record.stream import load

__all__ = ["Recorder", "load"]
