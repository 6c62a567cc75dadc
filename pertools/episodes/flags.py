"""What a buffer has been told about the fields that mark its episodes, and the usual names."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from pertools.support.checks import one_of, true_or_false

# Nothing follows "terminated". "truncated" cuts an episode short. "done" is either of the two.
FLAGS = ("terminated", "truncated", "done")
MEANINGS = (*FLAGS, "continues", "starts", "episode")
# What D4RL, Minari, RLDS, Dreamer, Dopamine, RLlib, Stable-Baselines3, Brax, Isaac Lab, TorchRL and
# LeRobot call the flags. These words have other uses too, so only 1 or True raises such a flag.
_OTHER_NAMES = {
    "terminated": "terminal terminals is_terminal termination terminations terminateds "
    "next.terminated",
    "truncated": "timeout timeouts time_outs truncation truncations truncateds "
    "TimeLimit.truncated next.truncated",
    "done": "dones is_last episode_end next.done",
}
USUAL = {name: flag for flag in FLAGS for name in (flag, *_OTHER_NAMES[flag].split())}
# Datasets disagree on these, so they decide nothing. They only lead to a question.
_WELL_KNOWN = {
    "continues": "mask masks not_done not_dones notdone nonterminal nonterminals cont continues",
    "starts": "is_first is_init episode_start episode_starts",
    "episode": "episode episode_index episode_id episode_ids episode_idx eps_id trajectory "
    "trajectory_id trajectory_index traj_id traj_ids traj_index",
    "terminated": "is_terminated game_over",
    "truncated": "is_truncated",
    "done": "is_done episode_ends episode_terminals dones_float",
}
WELL_KNOWN = {name: meaning for meaning, names in _WELL_KNOWN.items() for name in names.split()}
_FLAG_WORD = re.compile(
    r"(?:^|[._])(?:(terminat?|trunc|timeout)\w*|(done)s?)(?:$|_)", re.IGNORECASE
)
_END_WORD = re.compile(r"^\d+$|^d$|(^|[._])(end|over|finish|final|last|reset|dead)", re.IGNORECASE)


def likely_meaning(name: str, dtype: np.dtype[Any]) -> str | None:
    """What other people's data means by a scalar field of this name, if that marks episodes."""
    if meaning := WELL_KNOWN.get(name.rpartition(".")[2].lower()):
        return meaning if meaning == "episode" or dtype.kind in "biuf" else None
    if dtype.kind != "b" or not (found := _FLAG_WORD.search(name)):
        return None
    return "done" if found[2] else "terminated" if "term" in found[1].lower() else "truncated"


def may_be_end_flag(name: str, dtype: np.dtype[Any]) -> bool:
    """Whether a message may propose this scalar: a bool in a tuple, or one named like an end."""
    return dtype.kind == "b" and _END_WORD.search(name) is not None


@dataclass(frozen=True, eq=False)
class EndFlags:
    """A buffer's `end_flags` and `check_gaps`, and what its steps have settled since.

    Args:
        named: Fields with their meanings, as in `{"game_over": "terminated"}`. The meaning `None`
            says that a field is no marker.
        check_gaps: Whether a step's observation is held against the previous step's next one.
        needs_marker: Whether steps without any marker are refused.
        is_trusted: Whether an earlier release stored the buffer, so that no marker is questioned.
        is_shaped: Whether a writer has stored n-step items or sequences.
    """

    named: dict[str, str | None] = field(default_factory=dict)
    check_gaps: bool = True
    needs_marker: bool = True
    is_trusted: bool = False
    is_shaped: bool = False

    @classmethod
    def of(cls, named: Any, check_gaps: bool) -> Self:
        """From a buffer's arguments."""
        given = {} if named is None else named
        if not isinstance(given, Mapping) or not all(isinstance(name, str) for name in given):
            raise TypeError(
                "end_flags must give each field its meaning, as in {'game_over': 'terminated'}, "
                f"not {named!r:.80}"
            )
        for name, meaning in given.items():
            if meaning is not None:
                one_of(f"the meaning of {name!r}", meaning, MEANINGS)
        return cls(dict(given), true_or_false("check_gaps", check_gaps), named is None)

    @cached_property
    def meanings(self) -> dict[str, str]:
        return {name: meaning for name, meaning in (USUAL | self.named).items() if meaning}

    def ignoring(self, names: Iterable[str]) -> Self:
        """Flags under which these fields are no markers, unless they were named as such."""
        new = [name for name in names if name not in self.named]
        return replace(self, named=dict.fromkeys(new) | self.named) if new else self
