"""What a study runs."""

from pertools.study.workloads.base import Workload
from pertools.study.workloads.cliffwalk import Cliffwalk
from pertools.study.workloads.custom import Custom
from pertools.study.workloads.dqn import DQN
from pertools.study.workloads.noisy import NoisyChain
from pertools.study.workloads.sb3 import SB3
from pertools.study.workloads.suite import TASKS
from pertools.study.workloads.trace import Trace

BUILT_IN: dict[str, type[Workload]] = {
    w.kind: w for w in (Cliffwalk, NoisyChain, Trace, DQN, SB3, *TASKS)
}

__all__ = ["BUILT_IN", "DQN", "SB3", "Cliffwalk", "Custom", "NoisyChain", "Trace", "Workload"]
