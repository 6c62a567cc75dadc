"""Frozen values that say what law to follow. They hold no state and run no kernel."""

from pertools.schemes.base import BatchPlan, Items, LearnerLoss, Scheme
from pertools.schemes.initial import ShareOfTotal, UntilFull
from pertools.schemes.published.cer import CER
from pertools.schemes.published.curious import CuriousReplay
from pertools.schemes.published.ere import ERE
from pertools.schemes.published.lap import LAP
from pertools.schemes.published.mixing import UniformMixing
from pertools.schemes.published.pser import PSER
from pertools.schemes.published.relo import ReLo
from pertools.schemes.schedules import Linear, Schedule
from pertools.schemes.standard import DequePriority, DictPriority, Proportional, RankBased, Uniform

__all__ = [
    "CER",
    "ERE",
    "LAP",
    "PSER",
    "BatchPlan",
    "CuriousReplay",
    "DequePriority",
    "DictPriority",
    "Items",
    "LearnerLoss",
    "Linear",
    "Proportional",
    "RankBased",
    "ReLo",
    "Schedule",
    "Scheme",
    "ShareOfTotal",
    "Uniform",
    "UniformMixing",
    "UntilFull",
]
