from html import escape
from pathlib import Path

import pertools as pt
from pertools.plots import page
from pertools.study import Arm, Study, load
from tests.study.helpers import run


def train(trial):
    buffer = trial.buffer(2)
    buffer.extend({"x": [0, 1]}, [1, 9])
    buffer.sample(100)
    return {"Uniform": 0, "Proportional": 50, "RankBased": -50}.get(
        type(trial.scheme).__name__, 1
    ) + trial.seed


def test_the_report_opens_with_what_differs_and_what_else_may_explain_it(tmp_path, monkeypatch):
    arms = [pt.Uniform(), pt.Proportional(alpha=1, beta=1), pt.RankBased(), pt.DictPriority()]
    results = run(Study(train, arms, seeds=5), tmp_path)
    found = results.findings()
    assert found[0].startswith("Compared with uniform, 1 arm is better and 1 arm is worse.")
    assert "allowing for 3 comparisons" in found[0]
    assert found[1].startswith("proportional is better than uniform in score: +50 (+4")
    assert found[1].endswith("A run of it wins with probability 1.00.")
    assert found[2].startswith("rank-based is worse than uniform in score: -50 (-5")
    assert found[3].startswith("Cannot be told apart from uniform in score: dict-priority at +1 (")
    assert found.pop(4).endswith("about this many seeds in all: 9 for dict-priority.")
    assert "beta (1 for proportional; 0.5 for rank-based; else 0)" in found[4]
    assert "normalize" not in found[4]
    assert found[5].startswith("Mean weights range from 0.2 (proportional) to 1 (uniform)")

    monkeypatch.setattr(page.Page, "figure", lambda *_, **__: None)
    opening = results.report().read_text(encoding="utf-8").split("<h2")[1]
    assert all(escape(sentence) in opening for sentence in found)


def test_a_baseline_that_is_left_out_of_the_tuning_is_pointed_out(tmp_path):
    def findings(best=2, **fixed):
        def peaked(trial, step_size):
            return train(trial) - abs(step_size - best)

        arms = [Arm("uniform", "Uniform", **fixed), pt.Proportional(alpha=1, beta=1)]
        study = Study(peaked, arms, seeds=1, tune={"seeds": 1, "step_size": [1, 2, 3]})
        return " ".join(run(study, tmp_path).findings())

    fair, unfair, at_edge = findings(), findings(step_size=1), findings(best=3)
    assert "step size was tuned, which allows" in fair and "not tuned" not in fair
    assert "It was not tuned for uniform." in unfair and "which allows" not in unfair
    assert "at the edge" in at_edge and "which allows" not in at_edge


def test_unequal_tuning_is_pointed_out(tmp_path):
    def findings(**tune):
        arms = ["Uniform", "Proportional"]
        study = Study(lambda trial, rate: rate, arms, seeds=1, tune={"rate": [1, 2], **tune})
        return " ".join(run(study, tmp_path).findings())

    assert "tuning runs (6 for uniform; 12 for proportional)" in findings(alpha=[0.5, 1])
    assert "tuning runs" not in findings()


def test_under_adam_weights_are_no_step_size():
    found = " ".join(load(Path(__file__).parents[2] / "experiments/results/minatar").findings())
    assert "Adam and RMSprop cancel a constant factor" in found
    assert "times as large" not in found and "scales the step" not in found


def test_a_factor_that_an_arm_shares_with_its_baseline_is_no_difference(tmp_path):
    study = Study(lambda trial, size: size, ["Uniform", "LAP"], grid={"size": [1, 2]}, seeds=1)
    (sentence,) = (s for s in run(study, tmp_path).findings() if "differ in" in s)
    assert "kappa (1 for lap)" in sentence
    assert "size," not in sentence


def test_findings_without_a_baseline_enough_seeds_or_a_second_arm(tmp_path):
    def findings(*arms):
        return run(Study(lambda trial: trial.scheme.alpha, arms, seeds=3), tmp_path).findings()

    first = findings("Proportional", "RankBased")[0]
    assert "told apart from proportional" in first and "at least 4 seeds" in first
    assert findings("Proportional") == [
        "Nothing is compared: no arm and baseline both have a finished run."
    ]
