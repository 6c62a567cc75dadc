"""Each built-in scheme beside `Proportional`."""

from collections.abc import Iterator

import numpy as np

import pertools as pt
from experiments.benchmark.contestants import OurLaBER, Ours
from experiments.benchmark.table import Medians, Rows, Target, timed
from experiments.benchmark.work import BATCHES, SIZES, STANDARD, Rising, mostly_equal

PUBLISHED = ("LAP", "PSER", "ERE", "CER", "ReLo", "CuriousReplay", "UniformMixing")
RANKED = ("RankBased", "RankBased, mostly equal", "RankBased, sorted")
DISTINCT = '`draw="without_replacement"`'
BOUNDS = {
    DISTINCT: 3,
    "DequePriority": 1.5,
    "DictPriority": 1.3,
    **dict.fromkeys(RANKED, 2.7),
    **dict.fromkeys(PUBLISHED, 2.5),
}


def measure(rounds: int) -> Rows:
    plain = ("Proportional", "Uniform", "DequePriority", "DictPriority", "RankBased", *PUBLISHED)
    field = {name: Ours(STANDARD, getattr(pt, name)()) for name in plain} | {
        "RankBased, mostly equal": Ours(STANDARD, pt.RankBased(), mostly_equal),
        "RankBased, sorted": Ours(STANDARD, pt.RankBased(), Rising()),
        DISTINCT: Ours(STANDARD, pt.Proportional(draw="without_replacement")),
        "LaBER": OurLaBER(STANDARD, pt.Uniform()),
    }
    for n in BATCHES:
        tasks = {name: contestant.cycle(n) for name, contestant in field.items()}
        tasks["LaBER's first batch"] = field["Uniform"].sample(4 * n)
        yield from timed("cycle", tasks, rounds, capacity=STANDARD.capacity, batch=n)
    for n in BATCHES[:2]:  # The add evicts, which is where DictPriority differs.
        steps = {name: field[name].agent_step(n) for name in ("Proportional", "DictPriority")}
        yield from timed("agent step", steps, rounds, capacity=STANDARD.capacity, batch=n)


def targets(median: Medians) -> Iterator[Target]:
    def cost(name: str) -> list[float]:
        return median.ratios("cycle", name, "Proportional", *BATCHES)

    for name, bound in BOUNDS.items():
        yield Target(f"{name}, cycle of {SIZES}", cost(name), at_most=bound)
    evicting = median.ratios("agent step", "DictPriority", "Proportional", *BATCHES[:2])
    yield Target("DictPriority, `add` + cycle of 32 / 256", evicting, at_most=1.5)
    rest = np.subtract(cost("LaBER"), cost("LaBER's first batch")).tolist()
    yield Target(f"LaBER less its first batch, cycle of {SIZES}", rest, at_most=3)
