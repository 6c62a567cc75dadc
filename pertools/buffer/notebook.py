"""A buffer as a notebook shows it."""

import numpy as np

from pertools.sampling import Sampler
from pertools.sampling.sampler import core_of
from pertools.storage import Layout
from pertools.support.notebook import html_table

SAMPLED_ITEMS = 4096


def buffer_html(name: str, sampler: Sampler, layout: Layout | None) -> str:
    """The priorities are those of an even sample, so that the time does not grow with the size."""
    rows: list[tuple[str, object]] = [
        ("scheme", repr(sampler.scheme)),
        ("items added", sampler.added),
        ("sample calls", sampler.steps),
        ("α, β", f"{sampler.alpha:.3g}, {sampler.beta:.3g}"),
    ]
    if sampler.declined:
        rows.append(("items declined", sampler.declined))
    if sampler.drawable < len(sampler):
        rows.append(("drawable", sampler.drawable))
    if len(sampler):
        state = core_of(sampler).state  # `columns` would first bring every mass up to date.
        priorities = state.records["priority"][state.scattered_slots(SAMPLED_ITEMS)]
        low, median, high = np.quantile(priorities, [0, 0.5, 1])
        basis = f" (of a sample of {len(priorities):,})" * (len(priorities) < len(sampler))
        rows.append(("priorities", f"{low:.3g} to {high:.3g}, median {median:.3g}{basis}"))
    for field in layout.fields if layout else ():
        rows.append((f"field {field.name}", f"{field.dtype} {field.shape or ''}"))
    return html_table(f"{name}: {len(sampler):,} of {sampler.capacity:,} items", rows)
