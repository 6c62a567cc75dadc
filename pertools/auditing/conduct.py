"""Scenarios about how a subject treats its caller, rather than about its law."""

import pickle

import numpy as np

from pertools.auditing.evidence import Fault
from pertools.auditing.probe import as_array, fingerprint
from pertools.auditing.trial import Trial


def arrays(trial: Trial) -> None:
    trial.load(trial.capacity)
    trial.assign(trial.around(1))
    for n in (32, 32, 8, 1, 256):
        kept = trial.sample(n)
        before = [fingerprint(part) for part in kept.returned]
        for _ in range(3):
            trial.learn(n, trial.around(1))
        trial.add(trial.capacity // 2)
        names = zip(("tags", "handles", "weights"), kept.returned, before, strict=True)
        if changed := [name for name, part, was in names if fingerprint(part) != was]:
            text = f"later calls overwrite the {' and '.join(changed)} of a batch that was kept"
            trial.judge.contradict("arrays", text)
    handles = kept.returned[1]
    kind = as_array(handles).dtype if fingerprint(handles) is not None else None
    if kind in (np.float16, np.float32):
        text = f"handles are {kind}, which names the wrong item above 2^{np.finfo(kind).nmant + 1}"
        trial.judge.contradict("calls", text)
    trial.judge.exercised["arrays"] += trial.judge.exercised["contents"]


def isolation(trial: Trial) -> None:
    trial.load(trial.capacity)
    trial.assign(trial.around(0.3))
    other = trial.subject(trial.seed // 2)
    for tag in range(trial.capacity):
        other.add(trial.first_tag + 10_000 + tag)
    other.update(other.sample(4).returned[1], trial.around(100)(np.arange(4)))
    trial.add(2)
    trial.measure("while a second buffer is in use", 128, 12)


def seed(trial: Trial) -> None:
    def global_state() -> bytes:
        return pickle.dumps(np.random.get_state(legacy=False))  # noqa: NPY002

    def draws(seed: int) -> list[int]:
        subject = trial.subject(seed)
        for tag in range(trial.capacity):
            subject.add(trial.first_tag + tag)
        n = 1 if trial.scheme.draw == "without_replacement" else 3
        return [tag for _ in range(50) for tag in subject.sample(n).tags.tolist()]

    before = global_state()
    first, again, other = draws(trial.seed), draws(trial.seed), draws(trial.seed + 1)
    trial.judge.exercised["seed"] += 3 * len(first)
    if global_state() != before:
        trial.judge.contradict("seed", "NumPy's global random state is used or changed")
    if first != again:
        trial.judge.contradict("seed", "the same seed gives other draws")
    if first == other and len(set(first)) > 10:
        trial.judge.contradict("seed", "another seed gives the same draws")


def bad_input(trial: Trial) -> None:
    def demand_refusal(what: str, method: str, *arguments: object) -> None:
        if not trial.probe.refuses(method, *arguments):
            raise Fault("bad input", f"{what} is accepted")

    demand_refusal("a sample from an empty buffer", "sample", 4)
    trial.load(trial.capacity)
    trial.assign(trial.around(1, 0.3))
    demand_refusal("a batch size of -1", "sample", -1)
    if trial.scheme.draw == "without_replacement":
        demand_refusal("a batch of more distinct items than exist", "sample", trial.capacity + 1)
    reply = trial.sample(4)
    n, handles = len(reply.tags), reply.returned[1]
    for value in (np.nan, np.inf):
        demand_refusal(
            f"an error of {value}", "update", handles, np.append([50.0] * (n - 1), value)
        )
    for count in sorted({1, n // 2, n + 2} - {0, n}):
        what = f"an array of length {count} as the errors of {n} handles"
        demand_refusal(what, "update", handles, np.full(count, 50.0))
    trial.add(1)
    trial.measure("after calls that were refused", 128, 20)
