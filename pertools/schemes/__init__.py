"""Frozen values that define a sampling distribution. They hold no state and run no kernel."""

from pertools.schemes import presets
from pertools.schemes.base import BatchPlan, Items, LearnerLoss, Scheme
from pertools.schemes.keywords import Fade, Linear, Schedule, ShareOfTotal, UntilFull
from pertools.schemes.published import CER, ERE, LAP, PSER, CuriousReplay, ReLo, UniformMixing
from pertools.schemes.standard import DequePriority, DictPriority, Proportional, RankBased, Uniform
