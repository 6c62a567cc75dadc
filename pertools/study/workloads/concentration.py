"""How concentrated a scheme is on given errors, and the α that makes it so."""

from dataclasses import replace
from math import nan

import numpy as np
from numpy.typing import ArrayLike

from pertools.buffer import ReplayBuffer
from pertools.schemes import Scheme
from pertools.schemes.spec import keywords
from pertools.support.checks import real_number

MAX_ALPHA = 16.0


def stored_ess_fraction(buffer: ReplayBuffer) -> float:
    probabilities = buffer.sampler.columns()["probability"]
    return float(1 / (len(probabilities) * (probabilities @ probabilities)))


def _filled(errors: ArrayLike, scheme: Scheme) -> ReplayBuffer:
    values = np.asarray(errors)
    if values.ndim != 1 or not len(values):
        raise ValueError(f"errors must have one axis and some values, not shape {values.shape}")
    buffer = ReplayBuffer(len(values), scheme, seed=0)
    buffer.extend({"position": np.arange(len(values))}, values)
    return buffer


def ess_fraction(errors: ArrayLike, scheme: Scheme) -> float:
    """Effective sample size over N, 1 / (N · ΣP²), of a buffer that holds just these errors."""
    return stored_ess_fraction(_filled(errors, scheme))


def alpha_for_ess(errors: ArrayLike, scheme: Scheme, target: float) -> float:
    """The α at which `ess_fraction` is `target`; NaN if none from 0 to 16 gives it."""
    # Half a second to import, which every worker would pay.
    from scipy.optimize import brentq

    target = real_number("target", target, high=1, above=True)
    if "alpha" not in keywords(scheme):
        return nan
    buffer = _filled(errors, scheme)

    def excess(alpha: float) -> float:
        buffer.set_scheme(replace(scheme, alpha=alpha))
        return stored_ess_fraction(buffer) - target

    # Some rules for new items refuse an α of exactly 0.
    low, high = 1e-9, 1.0
    if (at_zero := excess(low)) < 1e-9:
        return 0.0 if at_zero > -1e-9 else nan
    while excess(high) > 0:
        if high >= MAX_ALPHA:
            return nan
        low, high = high, 2 * high
    return float(brentq(excess, low, high, xtol=1e-6))
