"""A study in Python. A study file says the same in TOML."""

import itertools
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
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
    read_tuned,
)
from pertools.study.definition.tuning import POINTS, Range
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
from pertools.study.workloads import Custom, Trace, Workload
from pertools.support.checks import suggestion, true_or_false, whole_number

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
            every task, and its own settings hold against the task's. A task may have a `type`,
            which is a workload of its own, and a `higher_is_better`.
        tune: For each setting to tune, a list of values or a range such as `{"low": 1e-4, "high":
            1e-2, "log": True}`. Each arm takes, on each task, the point with the best IQM on
            `seeds` (default 3) seeds that no scored run uses. Lists alone are tried in every
            combination. An arm with a range gets `points` (default 16) points, spread over its
            ranges and lists. A range with whole ends gives whole numbers, unless the setting's
            default is a float.
        seeds: A count from 0, or a list. Every arm gets the same seeds. Default 10.
        max_seeds: Add `seeds` more in each round, up to this many, to arms that lack a verdict and
            to their baselines. The error rate holds over all rounds.
        name: The report's title.
        baseline: The arm that the others are compared with, at the same grid values, or a
            list of such arms. By default the first `Uniform` arm.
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
        resources: What a run reserves on Ray or Slurm: `cpus` (1), `gpus` (0), `memory` in bytes
            (none), and on Slurm the time limit `minutes` (the partition's).
    """

    # A study pickled by an earlier release lacks these.
    tasks: Sequence[Task] = ()
    tuning_seeds: Sequence[int] = ()
    resources = Resources()
    further_seeds: Sequence[int] = ()
    more_baselines: Sequence[dict[str, str]] = ()
    has_ranges = False

    def __init__(
        self,
        workload: Any = None,
        arms: Sequence[Any] | Mapping[str, Any] | None = None,
        *,
        grid: Mapping[str, Any] | None = None,
        tasks: Sequence[Mapping[str, Any]] | Mapping[str, Any] | None = None,
        tune: Mapping[str, Any] | None = None,
        seeds: int | Iterable[int] = 10,
        max_seeds: int | None = None,
        name: str = "study",
        baseline: str | Sequence[str] | None = None,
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
        self.further_seeds = _further_seeds(self.seeds, max_seeds)
        self.recorder = build(RecorderSettings, "[recorder]", recorder)
        self.resources = build(Resources, "[resources]", resources)
        own = [task.get("type", self.workload) for task in listed] or [self.workload]
        labels = table("[report]", report)
        self.labels = build(Labels, "[report]", _shared_labels(own) | labels)
        self.tasks = _tasks(listed, self.workload, labels.get("higher_is_better"))
        if self.tasks:
            self.labels = replace(
                self.labels, higher_is_better=bool(self.tasks[0].higher_is_better)
            )
        factors = read_grid(grid)
        if "scheme" in factors:
            if arms is not None:
                raise ValueError("list the schemes as arms or in the grid, not both")
            arms = factors.pop("scheme")
        tuned = table("[tune]", tune)
        count = whole_number("[tune]'s seeds", tuned.pop("seeds", TUNING_SEEDS), 1, MAX_RUNS)
        # A list is the values of a setting of that name.
        has_points = "points" in tuned and not isinstance(tuned["points"], Iterable)
        tries = whole_number("[tune]'s points", tuned.pop("points"), 2) if has_points else POINTS
        to_tune = read_tuned(tuned)
        self.has_ranges = any(isinstance(values, Range) for values in to_tune.values())
        if has_points and not self.has_ranges:
            raise ValueError(
                "[tune]'s points needs a range, such as step_size = { low = 0.1, high = 1.0 }"
            )
        if tune and not tuned:
            raise ValueError("[tune] has nothing to tune: add a list such as step_size = [0.1, 1]")
        scored = set(self.all_seeds)
        unused = (seed for seed in itertools.count(FIRST_TUNING_SEED) if seed not in scored)
        self.tuning_seeds = list(itertools.islice(unused, count if tuned else 0))
        most = min(MAX_ARMS, MAX_RUNS // (len(scored) + len(self.tuning_seeds)))
        self.points = expand(
            read_arms(BASE_SCHEMES if arms is None else arms),
            self.tasks,
            factors,
            to_tune,
            self.workload,
            build(BufferSettings, "[buffer]", buffer),
            most=most if controls is False else most // (1 + len(CONTROLS)),
            tries=tries,
        )
        # Controls are judged apart, so that they cost the arms' verdicts no power.
        self.baselines, *self.more_baselines = _each_baseline(self.points, baseline)
        self.points += control_points(self.points, controls)

    @property
    def all_seeds(self) -> list[int]:
        """The seeds of every round, as far as `max_seeds`."""
        return [*self.seeds, *self.further_seeds]

    @property
    def opposite_tasks(self) -> list[str]:
        """The tasks on which a score is better the other way than `labels` say."""
        opposite = not self.labels.higher_is_better
        return [t.name for t in self.tasks if t.higher_is_better is opposite]

    def runs(self) -> list[tuple[str, int]]:
        """Each scored run's arm and seed. They go seed by seed, so that a stop leaves no bias."""
        return [(point.label, seed) for seed in self.seeds for point in self.points]

    @property
    def size(self) -> str:
        """In words, such as "5 arms × 2 tasks × 10 seeds"."""
        sizes = len({point.label for point in self.points}), len(self.tasks), len(self.seeds)
        named = zip(sizes, ("arm", "task", "seed"), strict=True)
        most = f", up to {len(self.all_seeds):,}" * bool(self.further_seeds)
        return " × ".join(counted(size, noun) for size, noun in named if size) + most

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


def _further_seeds(seeds: Sequence[int], max_seeds: Any) -> list[int]:
    if max_seeds is None:
        return []
    most = whole_number(
        f"beside {counted(len(seeds), 'seed')}, max_seeds", max_seeds, len(seeds), MAX_RUNS
    )
    taken = set(seeds)
    unused = (seed for seed in itertools.count() if seed not in taken)
    return list(itertools.islice(unused, most - len(seeds)))


def _with_workloads(tasks: Any) -> list[dict[str, Any]]:
    """Each task's table, with any `type` as a workload."""
    tasks = by_name("task", tasks)
    if isinstance(tasks, str) or not isinstance(tasks, Sequence) or not tasks:
        raise TypeError(f"tasks must be a list of one task or more, not {tasks!r}")
    tables = [table("a task", task) for task in tasks]
    for task in tables:
        if "type" in task:
            with located(f"task {task.get('name')!r}"):
                if task["type"] == Trace.kind and "path" in task:  # It has no default.
                    task["type"] = Trace(task["path"])
                task["type"] = as_workload(task["type"])
    return tables


def _shared_labels(workloads: list[Workload]) -> dict[str, Any]:
    """The defaults of `[report]` on which the workloads agree."""
    first, *others = (vars(workload.labels) for workload in workloads)
    return {key: value for key, value in first.items() if all(o[key] == value for o in others)}


def _tasks(tasks: list[dict[str, Any]], workload: Workload, higher: bool | None) -> list[Task]:
    """`higher` is the `higher_is_better` of `[report]`, if it has one."""
    found = []
    for task in tasks:
        own = task.get("type", workload)
        way = own.labels.higher_is_better
        if "higher_is_better" in task:
            way = true_or_false("a task's higher_is_better", task.pop("higher_is_better"))
        elif higher is not None:
            if higher != way and "type" in task and not isinstance(own, Custom):
                raise ValueError(
                    f"[report]'s higher_is_better would reverse task {task.get('name')!r}, of type "
                    f"{own.name}: set it in the tasks that it is meant for"
                )
            way = bool(higher)
        found.append(Task.read(task, higher_is_better=way))
    for name, uses in Counter(task.name for task in found).items():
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


def _each_baseline(points: list[Point], baseline: Any) -> list[dict[str, str]]:
    """`_baselines` for each of a list. Baselines are not compared with each other."""
    if not isinstance(baseline, list | tuple):
        return [_baselines(points, baseline)]
    if not baseline:
        raise ValueError("the list of baselines is empty: name one arm or more")
    each = [_baselines(points, text("a baseline", name)) for name in dict.fromkeys(baseline)]
    own = {label: label for matched in each for label in matched.values()}
    return [matched | own for matched in each]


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
