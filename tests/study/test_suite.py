import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import analysis.suite
import pertools as pt
from pertools import study
from pertools.cli import main
from pertools.plots import page
from pertools.study.settings import BufferSettings, RecorderSettings
from pertools.study.workloads.suite import TASKS, Propagation, RareItems, Stability
from pertools.study.workloads.suite.base import progress
from tests.study.helpers import QUIET, one_run, run, stored, write

ROOT = Path(__file__).parents[2]
each_task = pytest.mark.parametrize("task", TASKS, ids=lambda task: task.kind)


def twin_values(weights, inputs):
    if weights.shape[1] == inputs.shape[1]:
        return inputs @ weights[0]
    return np.maximum(inputs @ weights[:, :-1].T, 0) @ weights[:, -1] / np.sqrt(len(weights))


def twin_errors(weights, learner, data):
    q = twin_values(weights, learner.inputs)
    best = q.reshape(-1, learner.actions).max(axis=1)
    return data["reward"] + data["discount"] * best[data["next_state"]] - q[data["pair"]]


def twin_step(weights, learner, data, pulls):
    """It takes its gradients by finite differences."""
    x = learner.inputs[data["pair"]]
    nudges = 1e-6 * np.eye(weights.size).reshape(-1, *weights.shape)
    slopes = [twin_values(weights + d, x) - twin_values(weights - d, x) for d in nudges]
    return weights + (np.array(slopes) / 2e-6 @ pulls / len(pulls)).reshape(weights.shape)


@each_task
def test_a_learner_steps_as_its_numpy_twin(task):
    rng = np.random.default_rng(0)
    problem = task().problem(rng)
    learner = problem.learner
    weights = learner.weights.copy()
    for kappa in (np.inf, 0.05, np.inf):
        rows = rng.integers(task.stored, size=200)
        data = {name: column[rows] for name, column in problem.items.items()}
        importance = rng.random(200)
        errors = twin_errors(weights, learner, data)
        assert learner.errors(data) == pytest.approx(errors, abs=1e-7)
        learner.step(data, learner.errors(data), importance, 2.0, kappa)
        weights = twin_step(weights, learner, data, 2.0 * importance * errors.clip(-kappa, kappa))
        assert learner.weights == pytest.approx(weights, abs=1e-7)


@each_task
def test_a_whole_run_scores_as_a_plain_numpy_loop_does(task):
    workload, scheme = task(updates=160, step_size=2), pt.Proportional()
    settings = BufferSettings(capacity=task.stored), RecorderSettings(enabled=False)
    score = workload.run(study.Trial(scheme, 3, *settings))["score"]

    trial = study.Trial(scheme, 3, *settings)
    problem, buffer = workload.problem(trial.rng), trial.buffer()
    learner, weights = problem.learner, problem.learner.weights
    buffer.extend({name: column[: task.stored] for name, column in problem.items.items()})
    squares = [np.mean((twin_values(weights, problem.probes) - problem.truth) ** 2)]
    for update in range(160):
        first = task.stored + update * task.arrivals
        for row in range(first, first + task.arrivals):
            buffer.add({name: column[row] for name, column in problem.items.items()})
        batch = buffer.sample(16)
        errors = twin_errors(weights, learner, batch.data)
        buffer.update(batch.ids, errors)
        weights = twin_step(weights, learner, batch.data, 2 * batch.weights * errors)
        squares.append(np.mean((twin_values(weights, problem.probes) - problem.truth) ** 2))
    curve = np.clip(np.log10(squares[0] / np.array(squares[4::4])) / 3, 0, 1)
    whole = {Propagation: curve.mean(), RareItems: curve.mean(), Stability: curve[20:].min()}
    assert 0 < score == pytest.approx(whole.get(task, curve[20:].mean()), abs=1e-4)


@pytest.mark.parametrize("task", [Propagation, Stability])
def test_the_true_values_solve_the_stored_transitions(task):
    problem = task().problem(np.random.default_rng(0))
    items, q = problem.items, problem.truth
    best = q.reshape(-1, 2).max(axis=1)
    assert set(items["pair"]) == set(range(len(q)))
    backed_up = items["reward"] + items["discount"] * best[items["next_state"]]
    assert backed_up == pytest.approx(q[items["pair"]])


@pytest.mark.parametrize("task", TASKS[1:-1], ids=lambda task: task.kind)
def test_least_squares_finds_the_true_weights(task):
    problem = task().problem(np.random.default_rng(0))
    rows = slice(-800, None) if task.kind == "changing_target" else slice(None)
    fit = np.linalg.lstsq(problem.learner.inputs[rows], problem.items["reward"][rows])[0]
    tolerance = 0.3 if problem.items["noise"].any() else 1e-9
    assert problem.probes @ fit == pytest.approx(problem.truth, abs=tolerance)


def test_a_score_counts_the_decades_of_error_that_are_gone():
    errors = [np.nan, 50, 5, 0.5, 0.05, 0.005, 0]
    assert [progress(e, 5) for e in errors] == pytest.approx([0, 0, 0, 1 / 3, 2 / 3, 1, 1])


@dataclass(frozen=True)
class Quiet(pt.Scheme):
    signals = {"noise": 0.0}  # noqa: RUF012

    def mass(self, items):
        return 1.0 * (items.noise == 0)


def test_a_scheme_can_read_a_tasks_signals(tmp_path):
    assert one_run("unlearnable_noise", Quiet(beta=0), tmp_path, recorder=QUIET).score > 0.95


@pytest.mark.parametrize("scheme", ["ReLo", "LAP", "PSER"])
def test_a_scheme_with_needs_of_its_own_learns(scheme, tmp_path):
    assert one_run("forgetting", scheme, tmp_path, recorder=QUIET).score > 0


def test_a_run_that_diverges_scores_0(tmp_path):
    row = one_run(RareItems(step_size=1000), "Uniform", tmp_path, recorder=QUIET)
    assert (row.score, row.status) == (0, "unconverged")


def test_only_base_schemes_without_a_beta_get_the_suites():
    arms = ["DictPriority", "LAP", pt.RankBased(beta=1)]
    betas = {point.name: point.scheme.beta for point in study.suite(arms, seeds=1).points}
    assert betas == {"dict-priority": 0.4, "lap": 0, "rank-based": 1}


def test_the_scorecard_opens_the_report_and_one_more_arm_runs_alone(tmp_path, monkeypatch):
    monkeypatch.setattr(page.Page, "figure", lambda *args, **options: None)
    tasks = [
        {"name": "rare", "type": "rare_items", "step_size": 2, "range": [0, 1]},
        {"name": "<skew>", "type": "skewed_noise", "range": [0, 1]},
    ]
    options = {"tasks": tasks, "tune": None, "seeds": 12, "recorder": QUIET}
    arms = {"uniform": "Uniform", "twin": "Uniform"}
    run(study.suite(arms, **options), tmp_path)
    before = stored(tmp_path)
    results = run(study.suite(arms | {"greedy": pt.Proportional(beta=0)}, **options), tmp_path)
    assert len(stored(tmp_path).items() - before.items()) == 2 * 12
    assert results.scorecard()[["task", "arm", "verdict"]].to_numpy().tolist() == [
        ["rare", "twin", "unclear"], ["rare", "greedy", "better"],
        ["<skew>", "twin", "unclear"], ["<skew>", "greedy", "worse"],
    ]  # fmt: skip
    assert results.findings()[1:3] == [
        "Compared with uniform, twin is not shown to be better or worse on any task.",
        "Compared with uniform, greedy is worse on <skew>, and better on rare.",
    ]
    html = results.report().read_text(encoding="utf-8")
    marks = ['<td class="better">', "&lt;skew&gt;", "Findings</h2>", "<details>", "Comparison</h2>"]
    assert sorted(marks, key=html.index) == marks
    assert html.count("<details") == html.count("</details>")


def test_the_scorecard_promises_no_error_rate_once_seeds_are_added_by_hand(tmp_path):
    tasks = [{"name": kind, "type": kind, "updates": 40} for kind in ("rare_items", "forgetting")]

    def opening(seeds):
        options = {"tasks": tasks, "tune": None, "seeds": seeds, "recorder": QUIET}
        findings = run(study.suite(["Uniform", "Proportional"], **options), tmp_path).findings()
        return next(sentence for sentence in findings if "task by task" in sentence)

    assert "The chance of any false verdict is at most 5%." in opening(2)
    later = opening(3)
    assert "no error rate is promised" in later
    assert "5%" not in later


@pytest.mark.parametrize(("seeds", "recorded"), [(7, [0, 1, 2, 3, 4]), ([8, 9], [8, 9])])
def test_the_suite_records_a_few_seeds(seeds, recorded, tmp_path):
    tasks = [{"name": "rare", "type": "rare_items", "updates": 40}]
    results = run(study.suite(["Uniform"], tasks=tasks, tune=None, seeds=seeds), tmp_path)
    assert results.table("histograms").seed.unique().tolist() == recorded


MIXED = """
seeds = 1
baseline = "gone"
arms = [{ name = "gone", scheme = "RankBased" }]
tasks = [
    { name = "cliff", type = "cliffwalk", states = 3 },
    { name = "chain", type = "noisy_chain", updates = 20 },
]
"""


def test_the_command_replaces_the_arms_of_a_study_that_mixes_workloads(tmp_path, capsys):
    file = write(tmp_path / "mixed.toml", MIXED)
    arguments = ["--out", str(tmp_path / "out"), "--no-report", "--arms", "Uniform", "Proportional"]
    assert main(["run", str(file), *arguments]) == 0
    printed = [line.split()[:2] for line in capsys.readouterr().out.splitlines()[2:5]]
    assert printed == [["proportional"], ["cliff", "unclear"], ["chain", "unclear"]]
    runs = study.load(tmp_path / "out").table("runs")
    assert runs.noisy_draws.notna().tolist() == (runs.task == "chain").tolist()


def distance(trial, step_size=1.0):
    score = abs(step_size - 2) + trial.seed % 10 / 100 + (trial.scheme == pt.Uniform())
    trial.log(1, score)
    return score


def test_each_task_is_tuned_and_judged_in_its_own_direction(tmp_path, monkeypatch):
    monkeypatch.setattr(page.Page, "figure", lambda *args, **options: None)
    tasks = [
        {"name": "up", "type": distance},
        {"name": "down", "type": distance, "higher_is_better": False},
        {"name": "cliff", "type": "cliffwalk", "states": 2},
    ]
    options = {"tune": {"step_size": [0.1, 1.0], "seeds": 1}, "seeds": 6, "recorder": QUIET}
    results = run(study.Study(None, ["Uniform", "LAP"], tasks=tasks, **options), tmp_path)
    runs = results.table("runs")
    assert dict(zip(runs.task, runs.step_size, strict=True)) == {"up": 0.1, "down": 1, "cliff": 1}
    slopes = {task: own.score.corr(own.normalized) for task, own in runs.groupby("task")}
    assert slopes == pytest.approx({"up": 1, "down": -1, "cliff": -1})
    assert results.scorecard().verdict.tolist()[:2] == ["worse", "better"]
    results.report()
    assert "higher is better (lower on down, cliff)" in (tmp_path / "tables/paper.tex").read_text()


def test_a_trace_can_be_a_task():
    task = {"name": "mine", "type": "trace", "path": ROOT / "experiments/data/cartpole_td.csv"}
    (point,) = study.Study(arms=["Uniform"], tasks=[task]).points
    assert len(point.workload.errors) == 10_000


def test_a_mistake_in_mixing_workloads_is_refused():
    tasks = [{"name": "a"}, {"name": "b", "type": "stability"}]
    with pytest.raises(ValueError, match="would reverse task 'b'"):
        study.Study(distance, tasks=tasks, report={"higher_is_better": False})
    with pytest.raises(ValueError, match=r"needs a \[workload"):
        study.Study(tasks=tasks)


def test_the_readmes_command_puts_its_scheme_on_the_scorecard(tmp_path, monkeypatch, capsys):
    readme = (ROOT / "README.md").read_text(encoding="utf-8")
    write(
        tmp_path / "my_schemes.py",
        re.search(r"my_schemes.py -->\n```python\n(.*?)```", readme, re.S)[1],
    )
    arguments = re.search(r"pertools (run --arms .*)", readme)[1].split()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("pertools.study.definition.suite.STEP_SIZES", [1])
    assert main([*arguments, "--seeds", "1", "--no-report"]) == 0
    printed = capsys.readouterr().out.splitlines()[2:10]
    assert printed[0].split() == ["tiring"]
    assert [line.split("  ")[0] for line in printed[1:]] == [t.name for t in study.suite().tasks]


def test_the_pages_show_the_stored_scorecard():
    for page_name, tables in analysis.suite.scorecards().items():
        assert tables in (ROOT / page_name).read_text(encoding="utf-8")


def test_the_stored_study_is_the_suite():
    def plan(definition):
        tried = [c for point in definition.points[:35] for c in point.candidates]
        return definition.seeds, definition.tuning_seeds, definition.tasks, tried

    assert plan(study.read(ROOT / "experiments/studies/suite.toml")) == plan(study.suite())


def test_controls_change_one_thing_each_and_are_tuned():
    points = study.suite(["Uniform", "Proportional"], controls=True).points
    found = {
        point.label: {(c.scheme.normalize, c.scheme.draw, c.buffer.refresh_every) for c in tried}
        for point in points[7:]
        if len(tried := point.candidates) == 11
    }
    assert found == {
        "proportional": {("batch", "stratified", 0)},
        "proportional (mean weight 1)": {("mean", "stratified", 0)},
        "proportional (same objective)": {("batch", "reweighted", 0)},
        "proportional (fresh priorities)": {("batch", "stratified", 5)},
    }


def with_true_errors(trial):
    return len(trial.buffer(4, true_errors=lambda data: data["x"]))


@dataclass(frozen=True)
class Stubborn(pt.Proportional):
    def __post_init__(self):
        super().__post_init__()
        if self.draw == "reweighted":
            raise ValueError("it draws by priority")


@pytest.mark.parametrize(
    ("workload", "scheme", "controls", "refreshes"),
    [
        (with_true_errors, pt.Proportional(), True, [0, 0, 0, 100]),
        (lambda trial: 0, pt.Proportional(), True, [0, 0, 0]),
        ("cliffwalk", pt.Proportional(), {"refresh_every": 7}, [0, 0, 0, 7]),
        ("cliffwalk", pt.Proportional(), {"refresh_every": 0}, [0, 0, 0]),
        ("cliffwalk", study.Arm("oracle", "RankBased", refresh_every=1), True, [1, 1, 1, 1]),
        ("cliffwalk", Stubborn(), True, [0, 0, 5]),
        ("cliffwalk", pt.Uniform(), True, [0]),
    ],
)
def test_an_arm_gets_the_controls_that_it_can_have(workload, scheme, controls, refreshes):
    points = study.Study(workload, [scheme], controls=controls).points
    assert [point.buffer.refresh_every for point in points] == refreshes


def gains(trial, mean=0.0, reweighted=0.0, fresh=0.0):
    """The arm gains 10, and each control what is given: None fails, and a pair takes turns."""
    trial.buffer(4, true_errors=lambda data: data["x"])
    scheme = trial.scheme
    gain = 10 * (scheme != pt.Uniform())
    if scheme.normalize == "mean":
        gain = mean
    elif scheme.draw == "reweighted":
        gain = reweighted
    elif trial._buffer_settings.refresh_every:
        gain = fresh
    return trial.seed / 100 + (gain[trial.seed % 2] if isinstance(gain, list) else gain)


@pytest.mark.parametrize(
    ("mean", "reweighted", "fresh", "clauses"),
    [
        (0, 10, 15, [
            "it goes when the weights have mean 1 (+10.00 to 0), so it comes from their scale",
            "it stays when only the objective is kept (+10.00 to +10.00)",
            "fresh priorities make the arm better (+5.00)",
        ]),
        (5, -5, 10, [
            "it stays, though smaller, when the weights have mean 1 (+10.00 to +5.00)",
            "it is reversed when only the objective is kept (+10.00 to -5.00)",
            "fresh priorities change nothing",
        ]),
        ([-20, 40], 0, None, [
            "the controls cannot tell whether it stays when the weights have mean 1",
            "it goes when only the objective is kept (+10.00 to 0), so it comes from the sampling",
            "no run has fresh priorities",
        ]),
        (10, 10, [0, 20], [
            "it stays when the weights have mean 1 (+10.00 to +10.00)",
            "it stays when only the objective is kept (+10.00 to +10.00), so it does not need the",
            "the controls cannot tell whether fresh priorities change it",
        ]),
        (1, [-1, 9], 2, [
            "it mostly goes when the weights have mean 1 (+10.00 to +1.00)",
            "it shrinks when only the objective is kept (+10.00 to +4.00)",
            "fresh priorities make the arm worse (-8.00)",
        ]),
    ],
)  # fmt: skip
def test_the_findings_say_what_the_controls_show(mean, reweighted, fresh, clauses, tmp_path):
    workload = study.Custom(gains, mean=mean, reweighted=reweighted, fresh=fresh)
    options = {"seeds": 12, "controls": True, "recorder": QUIET}
    results = run(study.Study(workload, ["Uniform", "Proportional"], **options), tmp_path)
    said = results.findings()[-1].removeprefix("The gain of proportional: ").split("; ")
    assert [c[: len(wanted)] for c, wanted in zip(said, clauses, strict=True)] == clauses
    kept = np.array([np.nan if g is None else np.mean(g) for g in (mean, reweighted, fresh)])
    expected = {
        "control": ["mean weight 1", "same objective", "fresh priorities"],
        "difference_from_arm": kept - 10,
        "difference_from_baseline": kept,
    }
    table = results.table("controls", list(expected))
    pd.testing.assert_frame_equal(table, pd.DataFrame(expected), check_dtype=False, atol=0.02)


def test_controls_change_no_cell_of_the_scorecard(tmp_path, monkeypatch):
    monkeypatch.setattr(page.Page, "figure", lambda *args, **options: None)
    tasks = [{"name": name, "range": [0, 1], "fresh": None} for name in "ab"]
    options = {"tasks": tasks, "seeds": 8, "recorder": QUIET}
    arms = ["Uniform", "Proportional"]
    plain = run(study.Study(gains, arms, **options), tmp_path).scorecard()
    results = run(study.Study(gains, arms, controls=True, **options), tmp_path)
    pd.testing.assert_frame_equal(results.scorecard(), plain)
    assert results.table("controls").task.tolist() == [*"aaabbb"]
    html = results.report().read_text(encoding="utf-8")
    marks = [
        "16 runs failed: see",
        '<td class="better">',
        "The gain of proportional on b",
        "<details",
    ]
    assert sorted(marks, key=html.index) == marks
