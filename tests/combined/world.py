"""Real buffers, each beside its model, with the actors that feed them."""

import itertools
from contextlib import ExitStack
from dataclasses import dataclass
from math import isnan

import pertools as pt
from tests.combined.data import Environment, agree, keys_of, rows_agree, rows_of
from tests.combined.oracle.episodes import MARKINGS, Marks, window
from tests.combined.oracle.items import Refused, tag_of
from tests.combined.oracle.laws import DOUBT
from tests.combined.oracle.model import Model
from tests.combined.oracle.streams import GAMMA, Stream
from tests.combined.setups import buffer_of

SHARES = {"a": 0.25, "b": 0.75}
ENVIRONMENTS = 3


@dataclass
class Actor:
    """Adds to a buffer or a client, by itself or through a writer."""

    name: str
    door: object
    environments: list[Environment]
    streams: list[Stream]
    client: object = None

    @property
    def is_writer(self):
        return isinstance(self.door, pt.StepWriter)


class Probe:
    """A copy of a sampler, which shows the choices that it makes when items come one by one."""

    def __init__(self, state, scheme):
        self.sampler = pt.Sampler.from_state(state, scheme)

    def add(self, item):
        placed = self.sampler.add(item.error, pinned=item.pinned)
        item.id = placed and placed.id
        return placed is not None

    def overwrite(self, holder, item):
        if item.error is not None:
            self.sampler.update([holder.id], [item.error])

    def kept(self, items):
        return {item.tag for item in items if self.sampler.contains(item.id)[0]}


class Part:
    def __init__(self, world, name, law):
        self.world = world
        self.name = name
        self.folder = world.folder / name
        self.model = Model(world.setup.capacity, law, world.setup.episodes, bool(world.setup.key))
        self.buffer = buffer_of(world.setup, law, [world.seed, ord(name)], self.folder)
        self.is_on_disk = "disk" in world.setup.storage
        self.known = {}  # every item that has had an id, by that id
        self.last_seen = self.buffer.sampler.state()
        self.connections = ExitStack()
        self.client = None
        self.actors = self._actors(self.buffer, name)
        self.connect()

    def _actors(self, sink, name, client=None):
        setup = self.world.setup
        n_step = setup.reach and pt.NStep(setup.reach, GAMMA)
        sequences = setup.sequences and pt.Sequences(*setup.sequences)
        doors = {} if setup.is_shaped else {name: sink}
        for label, count in ((f"{name}_writer", None), (f"{name}_vector", ENVIRONMENTS)):
            doors[label] = pt.StepWriter(sink, n_step, sequences, num_envs=count, name=label)
        actors = []
        for label, door in doors.items():
            envs = range(getattr(door, "num_envs", None) or 1)
            environments = [Environment(setup, self.world.tags) for _ in envs]
            streams = [Stream(self.world.marks, setup.reach, setup.sequences) for _ in envs]
            actors.append(Actor(label, door, environments, streams, client))
        return actors

    def connect(self):
        if self.world.setup.is_served:
            server = self.connections.enter_context(pt.serve(self.buffer, timeout=60))
            self.client = self.connections.enter_context(server.client())
            self.actors += self._actors(self.client, f"{self.name}_client", self.client)

    def disconnect(self):
        self.connections.close()
        self.actors = [actor for actor in self.actors if actor.client is None]

    def go_on_with(self, buffer):
        self.buffer = buffer
        for actor in self.actors:
            actor.door = buffer.writers[actor.name] if actor.is_writer else buffer
        self.connect()

    def stored(self):
        return rows_of(self.buffer.get(self.buffer.ids())) if len(self.buffer) else []

    def store(self, calls, may_be_split):
        """Follow calls that the buffer has already taken, each a list of items."""
        if self.model.takes_one_by_one:
            probe = Probe(self.last_seen, self.buffer.scheme)
            for item in itertools.chain(*calls):
                self.world.reach(self.model.offer(item, probe))
            return
        kept = set(map(tag_of, self.stored()))
        for items in calls:
            if self.model.store(items, kept, may_be_split):
                self.world.reach(f"evict {self.model.law.evict}")
                if self.model.room < self.model.capacity:
                    self.world.reach("evict past a pin")

    def compare(self):
        model, buffer = self.model, self.buffer
        rows = self.stored()
        agree("stored tags", list(map(tag_of, rows)), [item.tag for item in model.items])
        for item, row, item_id in zip(model.items, rows, buffer.ids().tolist(), strict=True):
            rows_agree(f"item {item.tag}", row, item.fields)
            assert self.known.setdefault(item_id, item) is item, f"id {item_id} is used again"
            assert item.id in (None, item_id), f"item {item.tag} has changed its id"
            item.id = item_id
        agree("added", buffer.added, model.added)
        agree("declined", buffer.declined, model.declined)
        agree("steps", buffer.steps, model.batches)
        agree("stale_updates", buffer.stale_updates, model.stale_updates)
        self._compare_columns()
        if model.takes_one_by_one:
            self.last_seen = buffer.sampler.state()
        if model.has_key:
            keys = keys_of(self.world.setup)
            ids = {item.fields["key"]: item.id for item in model.items}
            found = (buffer if self.client is None else self.client).find(keys)
            agree("find", found.tolist(), [ids.get(key, -1) for key in keys])
        if model.has_episodes and model.items:
            view = pt.Window(2, before=1, fields=("tag",))
            links = [row["tag"] for row in rows_of(buffer.get(buffer.ids(), view=view))]
            windows = [window(item, 2, 1, model.across) for item in model.items]
            agree("links", links, [[it.tag if it else 0 for it in each] for each in windows])

    def _compare_columns(self):
        items = self.model.items
        law = self.model.probabilities()
        got = {name: column.tolist() for name, column in self.buffer.sampler.columns().items()}
        got["error"] = [None if isnan(error) else error for error in got["error"]]
        got.setdefault("pinned", [False] * len(items))
        for name in ("error", "priority", "replays", "pinned"):
            agree(name, got[name], [getattr(item, name) for item in items])
        # Rounding must not decide which of two nearly equal priorities has the better rank.
        for item, priority in zip(items, got["priority"], strict=True):
            item.priority = priority
        if self.model.law.kind == "signal":
            agree("doubt", got["doubt"], [item.doubt or DOUBT for item in items])
        agree("age", got["age"], [self.model.added - 1 - item.number for item in items])
        agree("drawable", got["drawable"], [item in law for item in items])
        law = self.model.probabilities()
        if self.model.law.draw == "reweighted":
            uniform = [(item in law) / (len(law) or 1) for item in items]
            agree("the uniform probability", got["probability"], uniform)
            got["probability"] = got["scheme_probability"]
        agree("probability", got["probability"], [law.get(item, 0.0) for item in items])


class World:
    def __init__(self, setup, seed, folder):
        self.setup = setup
        self.seed = seed
        self.folder = folder
        self.marks = Marks(MARKINGS[setup.marking], setup.check_gaps)
        self.tags = itertools.count(1)
        self.log = []
        self.reached = set()
        self.parts = [Part(self, name, law) for name, law in zip(SHARES, setup.laws, strict=False)]
        self.mix = None
        self.mix_ids = {}  # the part and item of each id that the mix has given
        if len(self.parts) > 1:
            self.mix = pt.Mix({part.name: part.buffer for part in self.parts}, SHARES, seed=seed)

    def reach(self, *features):
        self.reached.update(features)

    def refuses(self, why, call):
        self.log[-1] += f"  # refused: {why}"
        try:
            call()
        except (ValueError, TypeError):
            self.reach(f"refused: {why}")
        else:
            raise AssertionError(f"the call was taken, despite {why}")

    def allows(self, check, call):
        """Whether the oracle's `check` passes. If not, pertools must refuse the `call`."""
        try:
            check()
        except Refused as refusal:
            self.refuses(str(refusal), call)
            return False
        return True

    def compare(self):
        for part in self.parts:
            part.compare()

    def close(self):
        for part in self.parts:
            part.disconnect()
            part.buffer.close()
