"""What a scheme's `revisit` needs in the kernels' state."""

import numpy as np

from pertools.kernels import plans, revisiting
from pertools.kernels.state import REWEIGHTED, State
from pertools.native.memory import Arena
from pertools.sampling.arguments import Ids
from pertools.sampling.history import SamplerHistory


def prepare_revisiting(native: State, arena: Arena, share: float, history: SamplerHistory) -> Ids:
    """Returns each slot's last visit. Where the history has none, staleness starts from 0."""
    revisit, steps = native.revisit, native.count.steps
    revisit.share = share
    revisit.first_leaf = -(-(native.capacity - 1) // (revisiting.FAN_OUT - 1))
    nodes = arena.allocate(revisit.nodes, revisiting.FAN_OUT * (revisit.first_leaf + 1))
    revisit.nodes.point_at(nodes[revisiting.FAN_OUT - 1 :])  # Siblings then share cache lines.
    last = arena.allocate(revisit.last, native.capacity)
    known = steps if history.visits is None else np.minimum(history.visits, steps)
    last[: len(history.records)] = known
    native.hooks.enable(revisiting.refresh_visits, revisiting.note_visits)
    native.hooks.enable(revisiting.mix_in_staleness, plans.probabilities_of)
    if native.settings.draw != REWEIGHTED:  # There the staleness goes into the weights.
        native.hooks.enable(revisiting.draw_revisiting)
    return last
