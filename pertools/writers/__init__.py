"""What stands in front of a buffer and turns an environment's steps into its items."""

from pertools.writers.cutting import Sequences, sequence_errors
from pertools.writers.envs import EnvWriter
from pertools.writers.steps import StepWriter

__all__ = ["EnvWriter", "Sequences", "StepWriter", "sequence_errors"]
