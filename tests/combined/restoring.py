"""The move that goes on with a restored copy. The oracle is not told."""

import copy
import pickle

import pertools as pt
from tests.combined.data import rows_of
from tests.combined.world import SHARES


def _next_batch(source):
    try:
        batch = source.sample(4)
    except ValueError as error:
        return str(error)
    return batch.ids.tolist(), batch.weights.tolist(), rows_of(batch.data)


def _reopen(world):
    for part in world.parts:
        part.buffer.close()
    buffers = {
        part.name: pt.ReplayBuffer.load(part.folder, allow_pickle=True) for part in world.parts
    }
    return buffers["a"] if world.mix is None else pt.Mix(buffers, SHARES, seed=world.seed)


def _copy(world, way):
    old = world.parts[0].buffer if world.mix is None else world.mix
    if way == "pickle":
        new = pickle.loads(pickle.dumps(old))
    else:
        old.save(world.folder / "checkpoint")
        new = type(old).load(world.folder / "checkpoint", allow_pickle=True)
    assert _next_batch(copy.deepcopy(new)) == _next_batch(old), "the copy draws another batch"
    for part in world.parts:
        part.buffer.close()
        part.is_on_disk = False
    return new


def restore(world, rng):
    laws = [part.model.law for part in world.parts]
    can_mix = len({law.normalization for law in laws} - {None}) < 2
    can_reopen = can_mix and all(part.is_on_disk for part in world.parts)
    way = rng.choice(["checkpoint", "pickle", *["reopened folder"] * 6 * can_reopen])
    world.log.append(f"go on with a {way}")
    for part in world.parts:
        part.disconnect()
    new = _reopen(world) if way == "reopened folder" else _copy(world, way)
    if world.mix is not None:
        world.mix = new
        world.reach(*["a saved mix"] * (way == "checkpoint"))
    for part in world.parts:
        streams = [stream for actor in part.actors for stream in actor.streams]
        if any(stream.start < len(stream.steps) for stream in streams):
            world.reach("pending steps carried")
        part.go_on_with(new if world.mix is None else new.buffers[part.name])
    world.reach(way)
