"""Where an episode ends, as its steps show it: by a marker, or by a gap in the observations."""

from pertools.episodes.flags import EndFlags
from pertools.episodes.markers import Markers

__all__ = ["EndFlags", "Markers"]
