"""The two ways in which a trial ends early."""


class Fault(Exception):
    """The subject did something after which the oracle cannot follow it."""

    def __init__(self, check: str, text: str):
        super().__init__(text)
        self.check = check


class Unfit(Exception):
    """The subject's sizes or rules do not allow the rest of a trial. The message says why."""
