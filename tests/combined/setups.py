"""Random settings as plain values, and the pertools objects that they stand for."""

from dataclasses import dataclass, replace
from functools import partial

import pertools as pt
from tests.combined.oracle import laws
from tests.combined.oracle.episodes import MARKINGS
from tests.combined.oracle.turnover import ADMISSIONS, EVICTIONS


@dataclass(frozen=True)
class Doubting(pt.Scheme):
    signals = {"doubt": laws.DOUBT}  # noqa: RUF012
    depends_on = ("priority", "replays", "doubt")

    def mass(self, items):
        return items.priority**self.alpha * items.doubt / (1 + items.replays)


SCHEMES = {
    "proportional": pt.Proportional,
    "rank": pt.RankBased,
    "deque": pt.DequePriority,
    "dict": pt.DictPriority,
    "uniform": pt.Uniform,
    "pser": partial(pt.PSER, rho=laws.RHO, eta=laws.ETA, window=laws.SPREAD),
    "signal": Doubting,
}
DRAWS = ["stratified", "iid", "without_replacement", "reweighted"]
NORMALIZATIONS = ["batch", "buffer", "none", "mean"]
INITIALS = ["max_seen", "max_stored", "mean", "until_full", 0.75]
STORAGES = ["memory", "frames", "disk", "frames on disk", "device"]


@dataclass(frozen=True)
class Setup:
    capacity: int
    laws: tuple[laws.Law, ...]  # Two make a mix.
    episodes: tuple[int, bool, int] | None  # horizon, across, before
    marking: str
    check_gaps: bool
    reach: int | None  # the writers' n-step
    sequences: tuple[int, int] | None  # their length and overlap
    storage: str
    has_objects: bool
    is_finite: bool
    is_served: bool
    key: str | None  # "integer" or "text"

    @property
    def is_shaped(self):
        return bool(self.reach or self.sequences)

    @property
    def must_evict_oldest(self):
        return "frames" in self.storage or bool(self.sequences and self.sequences[1])


def random_law(rng, kinds, evictions, normalize, may_decline):
    kind = rng.choice(kinds)
    fades = kind != "rank" and rng.random() < 0.3
    may_be_zero = kind in ("deque", "dict")
    draw, evict = rng.choice(DRAWS), rng.choice(evictions)
    admit = ADMISSIONS[evict] if may_decline and rng.random() < 0.6 else "always"
    initial = "until_full" if kind == "dict" else rng.choice(INITIALS)
    if evict == "random" and admit == "always":  # One call's order of evictions is hidden.
        initial = rng.choice(["max_seen", 0.75])
    may_revisit = draw != "without_replacement" and normalize != "buffer"
    return laws.Law(
        kind=kind,
        alpha=rng.choice([0.0, 0.5, 0.7, 1.0]),
        beta=rng.choice([0.0, 0.4, 1.0]),
        eps=0.0 if may_be_zero and not fades else rng.choice([1e-6, 0.01]),
        clip=rng.choice([None, None, 2.0]),
        draw=draw,
        normalize=normalize,
        initial=initial,
        evict=evict,
        fade=(rng.choice([2.0, 7.5]), rng.choice(["add", "sample"])) if fades else None,
        admit=admit,
        max_replays=None if admit == "reservoir" else rng.choice([None, None, None, 2, 4]),
        revisit=rng.choice([0.0, 0.0, 0.3, 1.0]) if may_revisit else 0.0,
    )


def random_setup(rng):
    use = rng.choice(["plain", "plain", "views", "views", "views", "shaped"])
    episodes = None
    if use == "views":
        episodes = (rng.choice([1, 1, 1, 2, 3]), rng.random() < 0.3, rng.choice([0, 0, 0, 1, 2]))
    reach, sequences = None, None
    while use == "shaped" and not (reach or sequences):
        reach = rng.choice([None, 2, 3])
        sequences = rng.choice([None, None, (3, 0), (3, 1), (4, 3)])
    storage = rng.choice(["memory", *STORAGES])
    holds_back = episodes and (episodes[0] > 1 or episodes[2])
    evictions = [rule for rule in EVICTIONS if rule != "lowest" or not holds_back]
    if "frames" in storage or (sequences and sequences[1]):
        evictions = ["oldest"]
    key = None if episodes or sequences else rng.choice([None, "integer", "text"])
    may_decline = not episodes and rng.random() < 0.8
    kinds = [kind for kind in SCHEMES if kind != "pser" or not (key or may_decline)]
    normalize = rng.choice(NORMALIZATIONS)
    parts = range(rng.choice([1, 1, 2]))
    chosen = [random_law(rng, kinds, evictions, normalize, may_decline) for _ in parts]
    if any(law.draw == "reweighted" for law in chosen):  # A mix needs one normalization.
        chosen = [replace(law, normalize="none") for law in chosen]
    return Setup(
        capacity=rng.choice([5, 9, 14, 20]),
        laws=tuple(chosen),
        episodes=episodes,
        marking=rng.choice(list(MARKINGS)),
        check_gaps=rng.random() < 0.75,
        reach=reach,
        sequences=sequences,
        storage=storage,
        has_objects=rng.random() < 0.3,
        is_finite=rng.random() < 0.5,
        is_served=rng.random() < 0.4,
        key=key,
    )


def scheme_of(law):
    names = "eps", "clip", "draw", "initial", "evict", "admit", "max_replays", "revisit"
    keywords = {name: getattr(law, name) for name in names}
    if law.initial == "until_full":
        keywords["initial"] = pt.UntilFull(laws.UNTIL_FULL)
    if law.fade:
        keywords["fade"] = pt.Fade(law.fade[0], clock=law.fade[1])
    if law.kind != "uniform":
        keywords |= {"alpha": law.alpha, "beta": law.beta, "normalize": law.normalize}
    return SCHEMES[law.kind](**keywords)


def buffer_of(setup, law, seed, folder):
    parts = [
        ("frames" in setup.storage, pt.Frames("obs.image", "next_obs.image", axis=-3)),
        ("disk" in setup.storage, pt.Disk(folder)),
        (setup.storage == "device", pt.Device("cpu")),
        (setup.has_objects, pt.Objects("moves")),
        (setup.is_finite, pt.Finite("reward")),
    ]
    return pt.ReplayBuffer(
        setup.capacity,
        scheme_of(law),
        seed=seed,
        storage=[part for is_used, part in parts if is_used],
        end_flags=MARKINGS[setup.marking],
        episodes=setup.episodes and pt.Episodes(*setup.episodes),
        check_gaps=setup.check_gaps,
        key=setup.key and "key",
    )
