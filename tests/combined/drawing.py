"""Moves that read: batches and views, from a buffer, a client or a mix."""

from dataclasses import dataclass
from math import expm1, log1p

import pertools as pt
from tests.combined.data import agree, rows_agree, rows_of
from tests.combined.features import law_features, setup_features
from tests.combined.oracle import episodes
from tests.combined.oracle.items import Refused, tag_of
from tests.combined.world import SHARES

FLOAT32 = 1e-5


@dataclass
class Source:
    name: str
    door: object
    shares: dict  # by part
    known: dict  # the part and item of each id

    @property
    def kind(self):
        return self.name.rpartition("_")[2] if len(self.name) > 1 else "buffer"


def random_source(world, rng):
    if world.mix is not None and rng.random() < 0.6:
        shares = {part: SHARES[part.name] for part in world.parts}
        return Source("mix", world.mix, shares, world.mix_ids)
    part = rng.choice(world.parts)
    known = {item_id: (part, item) for item_id, item in part.known.items()}
    if part.client is not None and rng.random() < 0.5:
        return Source(f"{part.name}_client", part.client, {part: 1.0}, known)
    return Source(part.name, part.buffer, {part: 1.0}, known)


def random_window(rng, **keywords):
    fields = rng.choice([None, ("tag", "state")])
    return pt.Window(rng.randint(1, 4), before=rng.randint(0, 2), fields=fields, **keywords)


def _random_view(world, rng):
    if world.setup.episodes is None:
        return None
    goal = rng.choice(["future", "final", "episode"])
    return rng.choice(
        [
            None,
            random_window(rng, ids=rng.random() < 0.5),
            pt.NStep(rng.randint(1, 4), rng.choice([0.5, 1.0])),
            pt.Hindsight(episodes.goal_reward, rng.choice([0.5, 1.0]), goal),
        ]
    )


def _misses_last_steps(world, view):
    horizon, across, _ = world.setup.episodes or (1, False, 0)
    return isinstance(view, pt.NStep | pt.Hindsight) and horizon > 1 and not across


def compare_row(world, source, part, item, view, row):
    """Returns the items that the row shows."""
    shown = [item]
    wanted = item.fields
    if isinstance(view, pt.Window):
        steps = episodes.window(item, view.length, view.before, part.model.across)
        shown = list(filter(None, steps))
        wanted = episodes.stacked([step and step.fields for step in steps], view.fields)
        for step, step_id in zip(steps, row.pop("ids"), strict=True) if view.ids else ():
            assert (step_id == -1) == (step is None), "-1 is the id of padding, and of no step"
            if step:
                assert source.known.setdefault(step_id, (part, step))[1] is step, "a wrong id"
        if any(step.ends for step in shown[:-1]):
            world.reach("a window across an end")
    elif isinstance(view, pt.NStep):
        steps = [step.fields for step in episodes.run_from(item, view.n)]
        wanted = episodes.n_step(steps, view.gamma, world.marks)
    elif isinstance(view, pt.Hindsight):
        if row.pop("relabelled"):
            goal = row["obs.desired_goal"]
            assert goal in episodes.goals(item, view.goal), f"item {item.tag} has the goal {goal}"
            wanted = episodes.relabelled(item.fields, goal)
        else:
            assert view.share < 1, "a row was not relabelled"
    rows_agree(f"item {item.tag} as read", row, wanted)
    world.reach(f"{type(view).__name__ if view else 'items'} from a {source.kind}")
    return shown


def _check_sample(world, source, n, view):
    laws = [part.model.law for part in source.shares]
    if len({law.normalization for law in laws} - {None}) > 1:
        raise Refused("parts that normalize differently")
    for part, share in source.shares.items():
        part.model.check_draw(n * share)
    if _misses_last_steps(world, view):
        raise Refused("a horizon that hides last steps")


def _chances_without_replacement(law, items, reported):
    """Checks q / n, where q = 1 − exp(−P·τ) for one τ, or is known exactly."""
    assert len(set(items)) == len(items), "an item was drawn twice"
    n = len(items)
    possible = [chance for chance in law.values() if chance]
    if len(possible) == n:
        agree("q where nothing is left", reported, [1 / n] * n)
    elif max(possible) == min(possible):
        agree("q of equal items", reported, [1 / len(possible)] * n)
    elif max(possible) > 1.001 * min(possible) and min(reported) * n < 0.999:
        least, item = min(zip(reported, items, strict=True), key=lambda pair: pair[0])
        time = -log1p(-least * n) / law[item]
        wanted = [-expm1(-law[item] * time) / n for item in items]
        agree("q", reported, wanted, 1e-6)


def _compare_weights(source, drawn, batch, beta):
    reported = batch.probabilities.tolist()
    unscaled = [0.0] * len(drawn)
    largest = []
    for part, share in source.shares.items():
        scheme = part.model.law
        law = part.model.probabilities()
        places = [place for place, (owner, _) in enumerate(drawn) if owner is part]
        assert abs(len(places) - share * len(drawn)) < 1, f"{len(places)} rows are of {part.name}"
        items = [drawn[place][1] for place in places]
        chances = [reported[place] / share for place in places]
        if scheme.draw == "reweighted":
            agree("the batch's probabilities", chances, [1 / len(law)] * len(items))
            chances = [law[item] for item in items]
        elif not all(law.get(item) for item in items):
            raise AssertionError("an item of probability 0 was drawn")
        elif scheme.draw == "without_replacement":
            _chances_without_replacement(law, items, chances)
        else:
            agree("the batch's probabilities", chances, [law[item] for item in items])
        for place, chance in zip(places, chances, strict=True):
            unscaled[place] = scheme.unscaled_weight(chance, len(law), beta)
        largest.append(scheme.unscaled_weight(min(filter(None, law.values())), len(law), beta))
    schemes = [part.model.law for part in source.shares if part.model.law.normalization]
    normalize = schemes[0].normalization if schemes else "none"
    weights = batch.weights.tolist()
    mean = sum(unscaled) / len(unscaled)
    scale = {"batch": max(unscaled), "buffer": max(largest), "none": 1.0, "mean": mean}[normalize]
    if normalize == "buffer" and any(law.draw == "without_replacement" for law in schemes):
        scale = unscaled[0] / weights[0]  # The largest possible weight depends on the batch's τ.
        assert max(weights) <= 1 + FLOAT32, "a weight is above the largest possible"
    agree("weights", weights, [weight / scale for weight in unscaled], FLOAT32)


def sample(world, rng):
    source = random_source(world, rng)
    n = rng.choice([1, 3, 6])
    if source.kind == "mix":
        is_exact = any(part.model.law.draw == "without_replacement" for part in world.parts)
        n = rng.choice([4, 8] if is_exact else [4, 5, 7])
    laws = [part.model.law for part in source.shares]
    # The manual does not say what a call's own beta does to a `Uniform` that fades or revisits.
    is_open = any(law.kind == "uniform" and (law.fade or law.revisit) for law in laws)
    beta = None if is_open else rng.choice([None, None, 0.8])
    view = _random_view(world, rng)
    world.log.append(f"{source.name}.sample({n}, beta={beta}, view={view})")

    def call():
        return source.door.sample(n, beta=beta, view=view)

    if not world.allows(lambda: _check_sample(world, source, n, view), call):
        return
    batch = call()
    rows = rows_of(batch.data)
    agree("rows", len(rows), n)
    by_tag = {item.tag: (part, item) for part in source.shares for item in part.model.items}
    for item_id, row in zip(batch.ids.tolist(), rows, strict=True):
        tag = row["tag"][view.before] if isinstance(view, pt.Window) else tag_of(row)
        assert tag in by_tag, f"item {tag} is not stored"
        assert source.known.setdefault(item_id, by_tag[tag]) == by_tag[tag], "a wrong id"
    drawn = [source.known[item_id] for item_id in batch.ids.tolist()]
    _compare_weights(source, drawn, batch, beta)
    for part in source.shares:
        world.reach(*["a spent item left at a draw"] * bool(part.model.drop_spent()))
    for (part, item), row in zip(drawn, rows, strict=True):
        item.draws += 1
        item.visited = part.model.batches + 1
        for step in compare_row(world, source, part, item, view, row):
            step.replays += 1
    for part in source.shares:
        part.model.batches += 1
        world.reach(*law_features(part.model.law))
    world.reach(*setup_features(world.setup))


def get(world, rng):
    source = random_source(world, rng)
    view = _random_view(world, rng)
    if not source.known or _misses_last_steps(world, view):
        return
    ids = rng.choices(list(source.known)[-world.setup.capacity :], k=3)
    items = [source.known[item_id] for item_id in ids]
    world.log.append(f"{source.name}.get(ids of {[item.tag for _, item in items]}, view={view})")
    if not all(item.is_stored for _, item in items):
        world.refuses("an item that has left", lambda: source.door.get(ids, view=view))
        return
    for (part, item), row in zip(items, rows_of(source.door.get(ids, view=view)), strict=True):
        compare_row(world, source, part, item, view, row)
