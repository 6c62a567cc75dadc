"""The user's own training function as a workload."""

import copy
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from types import CodeType
from typing import Any

from pertools.schemes import Scheme
from pertools.study.settings import BufferSettings, check_keys
from pertools.study.trial import Trial
from pertools.study.workloads.base import Workload, seeded_globals
from pertools.support.frozen import store
from pertools.support.imports import import_object, import_path

FRESH_EVERY = 100


def _passes(code: CodeType, keyword: str) -> bool:
    """Whether a call in the code has this keyword. Python keeps their names as a tuple."""
    return any(isinstance(names, tuple) and keyword in names for names in code.co_consts)


@dataclass(frozen=True, init=False)
class Custom(Workload):
    """Your own training function as a workload.

    >>> from pertools import study
    >>> def train(trial, steps):
    ...     buffer = trial.buffer(100)
    ...     buffer.extend({"reward": trial.rng.random(steps)})
    ...     return buffer.sample(8).data["reward"].mean()
    >>> study.Study(study.Custom(train, steps=50), seeds=2)
    <Study 'study': 5 arms × 2 seeds>

    Args:
        function: Called as `function(trial, **settings)`; or its import path, `"module:function"`.
            It returns the score, or a dict of `score`, perhaps `converged`, and other scalars.
        **settings: Its keywords, which arms and grids can change.
    """

    function: Callable[..., Any]
    given: dict[str, Any]

    packages = ("torch", "gymnasium", "jax")

    def __init__(self, function: Callable[..., Any] | str, /, **settings: Any) -> None:
        found = import_object(function) if isinstance(function, str) else function
        if not inspect.isfunction(inspect.unwrap(found)):
            raise TypeError(f"{function!r} is not a function; it should be like train(trial, ...)")
        store(self, function=found, given=settings)
        try:
            inspect.signature(found).bind_partial(None)
        except TypeError:
            raise TypeError(f"{self.name} must take the trial as its first argument") from None
        check_keys(self.name, settings, self.settings_known())

    @property
    def name(self) -> str:
        return import_path(self.function)

    @property
    def fresh_every(self) -> int:
        """Only a run shows for sure whether it gives true errors, so `[controls]` can overrule."""
        return FRESH_EVERY if _passes(inspect.unwrap(self.function).__code__, "true_errors") else 0

    def _defaults(self) -> dict[str, Any]:
        """Of each keyword. A function with **keywords has those given here, so typos still show."""
        defaults: dict[str, Any] = {}
        for p in list(inspect.signature(self.function).parameters.values())[1:]:
            if p.kind is p.VAR_KEYWORD:
                defaults |= self.given
            elif p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY):
                defaults[p.name] = p.default
        return defaults

    def settings_known(self) -> list[str]:
        return list(self._defaults())

    def settings(self) -> dict[str, Any]:
        values = self._defaults() | self.given
        return {name: v for name, v in values.items() if v is not inspect.Parameter.empty}

    def changed(self, settings: dict[str, Any]) -> "Custom":
        return Custom(self.function, **{**self.given, **settings})

    def check(self, scheme: Scheme, buffer: BufferSettings) -> None:
        missing = [name for name in self.settings_known() if name not in self.settings()]
        if missing:
            raise ValueError(f"{self.name} needs a value for {', '.join(missing)}")

    def run(self, trial: Trial) -> Any:
        with seeded_globals(trial.seed):
            # A copy, so that a function that changes a list cannot reach the next run.
            return self.function(trial, **copy.deepcopy(self.given))
