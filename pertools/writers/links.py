"""Stores the items of several environments so that each follows its own environment's last."""

from typing import Any

import numpy as np

from pertools.buffer import ReplayBuffer
from pertools.writers.ring import Flags, Indices


def store_steps(
    buffer: ReplayBuffer,
    previous: Indices,
    items: Any,
    errors: Any,
    envs: Indices,
    ended: Flags | None,
    pinned: bool | Flags = False,
    **options: Any,
) -> Indices:
    """Extend the buffer, whose lock the caller holds, and return the new ids.

    Args:
        buffer: Where the items go.
        previous: The id of each environment's last item, or -1. It is brought up to date, even if
            the call is interrupted once the items are in.
        items: With a leading axis, or None if episodes end without any.
        errors: Their errors, or None.
        envs: Each item's environment, in rising order. Only one that has ended may have several.
        ended: Which environments' episodes end with these items, or None for none.
        pinned: Whether all of the items are pinned, or each one.
        **options: Further keywords of `extend`.
    """
    if not isinstance(pinned, bool):
        ids = store_steps(buffer, previous, items, errors, envs, ended, **options)
        buffer.pin(ids[pinned])
        return ids
    sampler, ids = buffer.sampler, envs[:0]
    if pinned:
        options["pinned"] = True
    if not sampler.tracks_episodes:
        ids = ids if items is None else buffer.extend(items, errors, **options)
        previous.fill(-1)
        return ids
    before, added, last_plain = previous.copy(), sampler.added, sampler.last_step
    try:
        if items is not None:
            follows = before[envs]
            if ended is not None:  # An environment's further items are linked once they have ids.
                follows[1:][envs[1:] == envs[:-1]] = -1
            # No flag counts here: those of an n-step item are its last step's.
            ids = buffer.extend(items, errors, follows=follows, ends=envs < 0, **options)
        previous[:] = _linked(buffer, before, ids, envs, ended)
    except BaseException:
        if sampler.added != added:
            kept = min(len(envs), buffer.capacity)
            ids = np.concatenate([np.full(len(envs) - kept, -1), buffer.ids(np.arange(-kept, 0))])
            previous[:] = _linked(buffer, before, ids, envs, ended)
        raise
    finally:
        if sampler.episodes is not None:  # A plain add must not continue an environment's episode.
            sampler.last_step = last_plain
    return ids


def _linked(
    buffer: ReplayBuffer, before: Indices, ids: Indices, envs: Indices, ended: Flags | None
) -> Indices:
    """Give the sampler the remaining links and the ends, and return each environment's last id."""
    sampler, last = buffer.sampler, before.copy()
    last[envs] = ids
    if ended is not None:
        again = (envs[1:] == envs[:-1]).nonzero()[0]
        sampler.link(ids[again + 1], ids[again])
        if sampler.episodes is not None:
            sampler.end_episode(last[ended & (last >= 0)])
        if sampler.episodes is None or not sampler.episodes.across:
            last[ended] = -1
    return last
