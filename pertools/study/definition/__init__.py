"""A study in Python. A study file says the same in TOML."""

import itertools
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from pertools.schemes import DequePriority, DictPriority, Proportional, RankBased, Uniform
from pertools.study.definition.controls import CONTROLS, control_points
from pertools.study.definition.grid import (
    MAX_ARMS,
    Arm,
    Point,
    Task,
    as_workload,
    expand,
    read_grid,
)
from pertools.study.settings import (
    BufferSettings,
    Labels,
    RecorderSettings,
    Resources,
    build,
    by_name,
    counted,
    located,
    table,
    text,
)
from pertools.study.workloads import Custom, Workload
from pertools.support.checks import suggestion, whole_number

BASE_SCHEMES = (Uniform, Proportional, RankBased, DequePriority, DictPriority)
MAX_RUNS = 1_000_000
MAX_SEED = 2**32 - 1
TUNING_SEEDS = 3
# Far from the scored seeds, so that adding to those leaves the tuning as it is.
FIRST_TUNING_SEED = 10**9


class Study:
    """A workload, arms, a grid and seeds. Building one checks all of it; nothing runs yet.

    A study has at most 10,000 arms and 1,000,000 runs. A buffer, batch or network must fit in the
    memory that a run will have: that of the machine, container or job, or what it reserves on Ray.

    >>> import pertools as pt
    >>> from pertools import study
    >>> arms = [pt.Uniform(), pt.Proportional()]
    >>> study.Study(study.Cliffwalk(states=4), arms, grid={"alpha": [0.5, 1]}, seeds=3)
    <Study 'study': 3 arms × 3 seeds>

    Args:
        workload: A built-in workload or its name, or a training function or its import path.
            None if every task has a `type`.
        arms: A list of `Arm`s or schemes, or a dict of them by name. By default the five base
            schemes, each with its own defaults.
        grid: A list of values for each factor, which is a setting of the scheme, the buffer or the
            workload. An arm runs at every combination of those that it has and does not set itself.
        tasks: A list of dicts, each a `name`, perhaps a `range` (the scores that count as 0 and 1),
            and settings of the workload or buffer; or a dict of them by name. Every arm runs on
            every task, and its own settings hold against the task's. A task's `type` is a workload
            of its own.
        tune: A grid to choose over. Each arm takes, on each task, the values with the best IQM
            on `seeds` (default 3) seeds that no scored run uses.
        seeds: A count from 0, or a list. Every arm gets the same seeds. Default 10.
        name: The report's title.
        baseline: The arm that the others are compared with, at the same grid values. By default
            the first `Uniform` arm.
        controls: Whether each prioritized arm gets control arms: one whose weights have mean 1, one
            with the same objective and uniform draws, and one with fresh priorities. A dict
            turns them on too: its `refresh_every` replaces the workload's own number of batches
            between refreshes, and 0 leaves that control out.
        buffer: `capacity` (the workload's own), `min_size` (1), and `refresh_every` (0, never): the
            batches between recomputing every priority from the true errors.
        recorder: `enabled` (True), `microscope` (True), and the `Recorder`'s `by`, `every`,
            `max_batches` (256), `max_looks` (64) and `max_histograms` (8). With `seeds` = n, only
            seeds 0 to n − 1 are recorded, which saves time and space.
        report: `score_label`, `curve_label`, `step_label`, `higher_is_better`, `log_scale`, and
            `curve_is_score`: whether a task's range applies to the curve. By default the
            workload's.
        resources: What a run reserves on Ray: `cpus` (1), `gpus` (0) and `memory` in bytes (none).
    """

    # A study pickled by version 0.1 lacks these.
    tasks: Sequence[Task] = ()
    tuning_seeds: Sequence[int] = ()
    resources = Resources()

    def __init__(
        self,
        workload: Any = None,
        arms: Sequence[Any] | Mapping[str, Any] | None = None,
        *,
        grid: Mapping[str, Any] | None = None,
        tasks: Sequence[Mapping[str, Any]] | Mapping[str, Any] | None = None,
        tune: Mapping[str, Any] | None = None,
        seeds: int | Iterable[int] = 10,
        name: str = "study",
        baseline: str | None = None,
        controls: bool | Mapping[str, Any] = False,
        buffer: Mapping[str, Any] | None = None,
        recorder: Mapping[str, Any] | None = None,
        report: Mapping[str, Any] | None = None,
        resources: Mapping[str, Any] | None = None,
    ) -> None:
        self.name = text("name", name)
        listed = [] if tasks is None else _with_workloads(tasks)
        workloads = [task.get("type") or workload for task in listed] or [workload]
        if None in workloads:
            raise ValueError('a study needs a [workload], such as type = "cliffwalk"')
        self.workload = as_workload(workloads[0] if workload is None else workload)
        self.seeds = _seeds(seeds)
        self.recorder = build(RecorderSettings, "[recorder]", recorder)
        self.resources = build(Resources, "[resources]", resources)
        labels = _labels([task.get("type", self.workload) for task in listed] or [self.workload])
        labels |= table("[report]", report)
        self.labels = build(Labels, "[report]", labels)
        factors = read_grid(grid)
        if "scheme" in factors:
            if arms is not None:
                raise ValueError("list the schemes as arms or in the grid, not both")
            arms = factors.pop("scheme")
        self.tasks = () if tasks is None else _tasks(listed, self.labels.higher_is_better)
        tuned = table("[tune]", tune)
        count = whole_number("[tune]'s seeds", tuned.pop("seeds", TUNING_SEEDS), 1, MAX_RUNS)
        if tune and not tuned:
            raise ValueError("[tune] has nothing to tune: add a list such as step_size = [0.1, 1]")
        scored = set(self.seeds)
        unused = (seed for seed in itertools.count(FIRST_TUNING_SEED) if seed not in scored)
        self.tuning_seeds = list(itertools.islice(unused, count if tuned else 0))
        most = min(MAX_ARMS, MAX_RUNS // (len(self.seeds) + len(self.tuning_seeds)))
        self.points = expand(
            read_arms(BASE_SCHEMES if arms is None else arms),
            self.tasks,
            factors,
            read_grid(tuned, "[tune]"),
            self.workload,
            build(BufferSettings, "[buffer]", buffer),
            most=most if controls is False else most // (1 + len(CONTROLS)),
        )
        # Controls are judged apart, so that they cost the arms' verdicts no power.
        self.baselines = _baselines(self.points, baseline)
        self.points += control_points(self.points, controls)

    def runs(self) -> list[tuple[str, int]]:
        """Each scored run's arm and seed. They go seed by seed, so that a stop leaves no bias."""
        return [(point.label, seed) for seed in self.seeds for point in self.points]

    @property
    def size(self) -> str:
        """In words, such as "5 arms × 2 tasks × 10 seeds"."""
        sizes = len({point.label for point in self.points}), len(self.tasks), len(self.seeds)
        named = zip(sizes, ("arm", "task", "seed"), strict=True)
        return " × ".join(counted(size, noun) for size, noun in named if size)

    def __repr__(self) -> str:
        return f"<Study {self.name!r}: {self.size}>"


def _seeds(seeds: Any) -> Sequence[int]:
    if isinstance(seeds, str | Mapping) or not isinstance(seeds, Iterable):
        return range(whole_number("seeds", seeds, 1, MAX_RUNS))
    listed = []
    for seed in seeds:
        listed.append(whole_number("a seed", seed, 0, MAX_SEED))
        if len(listed) > MAX_RUNS:
            raise ValueError(f"a study has at most {MAX_RUNS:,} seeds")
    if not listed or len(set(listed)) < len(listed):
        raise ValueError("seeds must be a count, or a list of different seeds")
    return listed


def _with_workloads(tasks: Any) -> list[dict[str, Any]]:
    """Each task's table, with any `type` as a workload."""
    tasks = by_name("task", tasks)
    if isinstance(tasks, str) or not isinstance(tasks, Sequence) or not tasks:
        raise TypeError(f"tasks must be a list of one task or more, not {tasks!r}")
    tables = [table("a task", task) for task in tasks]
    for task in tables:
        if "type" in task:
            with located(f"task {task.get('name')!r}"):
                task["type"] = as_workload(task["type"])
    return tables


def _labels(workloads: list[Workload]) -> dict[str, Any]:
    """The defaults of `[report]` on which the workloads agree."""
    ways = {w.labels.higher_is_better: w.name for w in workloads if not isinstance(w, Custom)}
    if len(ways) > 1:
        raise ValueError(
            f"a higher score is better in {ways[True]} and a lower one in {ways[False]}, but a "
            "study's tasks share one direction: make it two studies"
        )
    first, *others = (vars(workload.labels) for workload in workloads)
    agreed = {key: value for key, value in first.items() if all(o[key] == value for o in others)}
    return agreed | ({"higher_is_better": True in ways} if ways else {})


def _tasks(tasks: list[dict[str, Any]], higher_is_better: bool) -> list[Task]:
    found = [Task.read(task, higher_is_better=higher_is_better) for task in tasks]
    name, uses = Counter(task.name for task in found).most_common(1)[0]
    if uses > 1:
        raise ValueError(f"two tasks are both {name!r}: give each its own name")
    return found


def read_arms(arms: Any) -> list[Arm]:
    if isinstance(arms, Mapping):
        arms = [_named(name, arm) for name, arm in arms.items()]
    if isinstance(arms, str) or not isinstance(arms, Sequence) or not arms:
        raise TypeError(f"arms must be a list of one arm or more, not {arms!r}")
    return [arm if isinstance(arm, Arm) else Arm(None, arm) for arm in arms]


def _named(name: str, arm: Any) -> Arm:
    if isinstance(arm, Arm):
        return Arm(name, {"type": arm.kind, **arm.keywords}, grid=arm.grid, **arm.settings)
    return Arm(name, arm)


def _baselines(points: list[Point], baseline: str | None) -> dict[str, str]:
    """For each arm, the baseline arm that agrees with it on every factor that both have."""
    if baseline is None:
        baseline = next((point.name for point in points if type(point.scheme) is Uniform), None)
        if baseline is None:
            return {}
    candidates = [point for point in points if point.label == baseline]
    candidates = candidates or [point for point in points if point.name == baseline]
    if not candidates:
        names = dict.fromkeys(point.name for point in points)
        raise ValueError(f"the baseline {baseline!r} is no arm: {suggestion(baseline, names)}")
    lookups: dict[tuple[Any, ...], dict[tuple[str, ...], str]] = {}
    matched = {}
    for point in points:
        shared = tuple(key for key in candidates[0].varied if key in point.varied)
        if shared not in lookups:
            lookups[shared] = {
                tuple(candidate.varied[key] for key in shared): candidate.label
                for candidate in reversed(candidates)
            }
        values = tuple(point.varied[key] for key in shared)
        matched[point.label] = lookups[shared].get(values, candidates[0].label)
    return matched
