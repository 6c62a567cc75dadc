"""Moves that bring steps. Each makes real calls, and tells the oracle the same."""

from itertools import chain, compress
from math import nan

import numpy as np

from tests.combined.data import MOST_GAPS, Environment, agree, columns_of, item_of
from tests.combined.oracle.items import Item


def random_error(rng):
    return rng.choice([0.0, 1.0, -1.0, 3.5, rng.randrange(-300, 300) / 100])


def _steps(rng, environments, pinned=False):
    has_errors = rng.random() < 0.6
    has_doubts = rng.random() < 0.4
    return [
        Item(
            environment.step(rng),
            random_error(rng) if has_errors else None,
            pinned,
            rng.choice([0.25, 2.0, 3.0]) if has_doubts else None,
        )
        for environment in environments
    ]


def _call(world, actor, steps, is_single, **keywords):
    """Logs a call that brings these steps, and returns it, to be made."""
    fields = [step.fields for step in steps]
    errors = [step.error for step in steps]
    doubts = [step.doubt for step in steps]
    items = item_of(fields[0]) if is_single else columns_of(fields)
    if errors[0] is not None:
        keywords["error" if is_single and not actor.is_writer else "errors"] = (
            errors[0] if is_single else errors
        )
    if doubts[0] is not None:
        keywords["signals"] = {"doubt": doubts[0] if is_single else doubts}
    if steps[0].pinned:
        keywords["pinned"] = True
    method = "add" if is_single or actor.is_writer else "extend"
    shown = ", ".join(_shown(world, step) for step in fields)
    world.log.append(f"{actor.name}.{method}([{shown}], **{keywords})")
    return lambda: getattr(actor.door, method)(items, **keywords)


def _shown(world, step):
    marks = "".join(f" {name}={step[name]:g}" for name in world.marks.meanings)
    return f"<{step['tag']}: from {step['obs.achieved_goal']}{marks}>"


def _flushed(actor, call):
    def flushed_call():
        call()
        if actor.client is not None:
            actor.client.flush()

    return flushed_call


def _follow(part, actor, calls, returned):
    """`calls` has the items of each call, and `returned` what the real ones gave back."""
    if actor.client is not None:
        actor.client.flush()
    part.store(calls, may_be_split=actor.is_writer)
    part.compare()
    if actor.client is not None:
        agree("a client's ids", returned, [None] * len(returned))
        return
    assert not any(given is not None and np.ndim(given) == 0 and given < 0 for given in returned)
    ids = [i for given in returned for i in np.atleast_1d(-1 if given is None else given).tolist()]
    for item, given in zip(chain(*calls), ids, strict=True):
        if item.holder is None or item.holder.id is not None:
            agree(f"the id of item {item.tag}", given, item.holder.id if item.holder else -1)


def _choose(world, rng, is_wanted=lambda actor: True):
    part = rng.choice(world.parts)
    actors = list(filter(is_wanted, part.actors))
    return part, rng.choice(actors) if actors else None


def add(world, rng):
    """Some calls of `add` and `extend`, which a client need not send one by one."""
    part, actor = _choose(world, rng, lambda actor: not actor.is_writer)
    if actor is None:
        return
    (stream,) = actor.streams
    pinned = rng.random() < 0.12
    calls, returned = [], []
    for _ in range(1 if pinned or not part.model.room else rng.randint(1, 3)):
        count = rng.choice([1, 1, 1, 2, 4, 7])
        steps = _steps(rng, actor.environments * count, pinned)
        call = _call(world, actor, steps, is_single=count == 1)
        if not world.allows(
            lambda steps=steps: part.model.check_room(steps), _flushed(actor, call)
        ):
            stream.was_refused = True
            actor.environments[0].gaps += 1
            return
        returned.append(call())
        calls.append([it for step in steps for it in stream.cut_before(step) + stream.take(step)])
        world.reach("client add" if actor.client is not None else "add")
        if count > part.model.room:
            world.reach("more than fits")
    _follow(part, actor, calls, returned)


def write(world, rng):
    part, actor = _choose(world, rng, lambda actor: actor.is_writer)
    if not part.model.room:
        return
    is_single = actor.door.num_envs is None
    for _ in range(rng.randint(1, 4)):
        active = [is_single or rng.random() < 0.8 for _ in actor.streams]
        # The rows of environments that stand still hold something else, which is passed over.
        spare = Environment(world.setup, world.tags)
        sources = [env if on else spare for env, on in zip(actor.environments, active, strict=True)]
        steps = _steps(rng, sources)
        keywords = {} if all(active) else {"mask": active}
        ids = _call(world, actor, steps, is_single, **keywords)()
        rows = list(compress(zip(actor.streams, steps, strict=True), active))
        cut = [item for stream, step in rows for item in stream.cut_before(step)]
        items = [item for stream, step in rows for item in stream.take(step)]
        _follow(part, actor, [cut, items], [ids])
        if items:
            world.reach("writer" if is_single else "vector writer")
            world.reach(*["client writer"] * (actor.client is not None))
            world.reach(*["n-step writer"] * bool(world.setup.reach))
            world.reach(*["sequences"] * bool(world.setup.sequences))


def end_episode(world, rng):
    part, actor = _choose(world, rng)
    if not part.model.room:
        return
    ending = [len(actor.streams) == 1 or rng.random() < 0.6 for _ in actor.streams]
    arguments = [] if all(ending) else [ending]
    world.log.append(f"{actor.name}.end_episode(*{arguments})")
    ids = actor.door.end_episode(*arguments)
    streams = [stream for stream, ends in zip(actor.streams, ending, strict=True) if ends]
    items = [item for stream in streams for item in stream.end()]
    _follow(part, actor, [items] * actor.is_writer, [ids] * actor.is_writer)
    world.reach("end_episode")


def add_a_bad_step(world, rng):
    """The environment then either goes on from there, or from where it was before."""
    _, actor = _choose(world, rng)
    has_layout = all(stream.last for stream in actor.streams)
    if not has_layout or any(env.gaps >= MOST_GAPS for env in actor.environments):
        return
    before = [dict(vars(environment)) for environment in actor.environments]
    steps = _steps(rng, actor.environments)
    why = rng.choice(["a wrong shape", "an error of NaN", *["Finite"] * 2 * world.setup.is_finite])
    for step in steps:
        if why == "an error of NaN":
            step.error = nan
        else:
            step.fields |= {"reward": nan} if why == "Finite" else {"state": [0.5, 0.5]}
    world.refuses(why, _flushed(actor, _call(world, actor, steps, len(steps) == 1)))
    goes_on = rng.random() < 0.5
    for environment, stream, state in zip(actor.environments, actor.streams, before, strict=True):
        stream.was_refused = True
        if goes_on:
            environment.gaps += 1
        else:
            vars(environment).update(state)


def add_shuffled_rows(world, rng):
    part, actor = _choose(world, rng, lambda actor: not actor.is_writer)
    if actor is None or not (part.model.links_steps and world.setup.check_gaps):
        return
    environment = Environment(world.setup, world.tags)
    steps = _steps(rng, [environment] * 200)
    marks = world.marks
    plain = [step for step in steps if not marks.ends(step.fields)][::-1][:14]
    for step in plain:
        step.fields |= {name: 0 for name in marks.meanings if name not in marks.end_fields}
    world.refuses("shuffled rows", _flushed(actor, _call(world, actor, plain, is_single=False)))
    actor.streams[0].was_refused = True
