"""What the seeds of the test must reach. A setting counts once a batch was checked under it."""

from tests.combined.oracle.episodes import MARKINGS
from tests.combined.oracle.turnover import ADMISSIONS, EVICTIONS
from tests.combined.setups import DRAWS, INITIALS, NORMALIZATIONS, SCHEMES, STORAGES


def law_features(law):
    yield f"scheme {law.kind}"
    yield f"draw {law.draw}"
    yield f"initial {law.initial}"
    if law.kind != "uniform":
        yield f"normalize {law.normalize}"
    if law.fade:
        yield f"fade by {law.fade[1]}"
    if law.revisit:
        yield "revisit"


def setup_features(setup):
    yield f"storage {setup.storage}"
    if setup.key:
        yield f"{setup.key} key"
    if setup.has_objects:
        yield "objects"
    if setup.episodes:
        horizon, _, before = setup.episodes
        yield f"marking {setup.marking}"
        yield f"check_gaps {setup.check_gaps}"
        yield from ["horizon"] * (horizon > 1) + ["before"] * (before > 0)


SOURCES = ["buffer", "client", "mix"]
REFUSALS = [
    "pins leave no room",
    "a wrong shape",
    "an error of NaN",
    "Finite",
    "shuffled rows",
    "nothing to draw",
    "too few to draw without replacement",
    "parts that normalize differently",
    "a horizon that hides last steps",
    "a horizon under evict='lowest'",
    "admit with linked steps",
    "an item that has left",
    "padding without a mask",
    "one bad row",
    "taking an end back",
]
FEATURES = {
    *(f"scheme {kind}" for kind in SCHEMES),
    *(f"draw {draw}" for draw in DRAWS),
    *(f"initial {initial}" for initial in INITIALS),
    *(f"normalize {normalize}" for normalize in NORMALIZATIONS),
    *(f"evict {rule}" for rule in EVICTIONS),
    *(f"storage {storage}" for storage in STORAGES),
    *(f"marking {marking}" for marking in MARKINGS),
    *(f"refused: {why}" for why in REFUSALS),
    *(
        f"{view} from a {source}"
        for view in ("items", "Window", "NStep", "Hindsight")
        for source in SOURCES
    ),
    *(f"{call} on a {source}" for call in ("update", "set", "mask") for source in SOURCES),
    *("fade by add", "fade by sample", "a signal alone", "a late update", "set_scheme"),
    *("add", "client add", "more than fits", "evict past a pin", "pin", "unpin", "remove", "clear"),
    *("writer", "vector writer", "client writer", "n-step writer", "sequences", "end_episode"),
    *("check_gaps True", "check_gaps False", "horizon", "before", "a window across an end"),
    *("objects", "a flag raised", "checkpoint", "pickle", "reopened folder", "a saved mix"),
    *(f"admit {rule}" for rule in ADMISSIONS.values()),
    *("declined by if_higher", "declined by reservoir", "a spent item left at a draw", "revisit"),
    *("integer key", "text key", "an overwrite by key"),
    "pending steps carried",
}
