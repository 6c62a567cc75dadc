import numpy as np
import pytest

from pertools.study import Study, dry_run, read
from tests.study.helpers import assert_same_tables, run, stored, write

ARMS = ["Uniform", "Proportional", "RankBased", "LAP"]


def train(trial, scale=1):
    """Proportional wins at once, LAP once it has 12 seeds, and rank-based never."""
    gains = {"Proportional": 100, "LAP": 0.01}
    return scale * (np.sin(trial.seed) + gains.get(type(trial.scheme).__name__, 0))


def test_seeds_go_only_where_the_answer_is_open(tmp_path):
    study = Study(train, ARMS, seeds=6, max_seeds=20)
    assert len(dry_run(study, tmp_path)) == 24
    results = run(study, tmp_path)
    seeds = results.table("runs").groupby("arm", sort=False).seed.agg(list)
    assert seeds.tolist() == [list(range(count)) for count in (20, 6, 20, 12)]
    assert results.scorecard().verdict.tolist() == ["better", "unclear", "better"]
    assert "allowing for 3 comparisons and 4 looks" in results.findings()[0]

    before = stored(tmp_path)
    assert [line.state for line in dry_run(study, tmp_path)] == ["stored"] * 58
    assert run(study, tmp_path).findings() == results.findings()
    assert stored(tmp_path) == before


def test_rounds_resume_with_tasks_tuning_controls_and_two_baselines(tmp_path):
    stop = write(tmp_path / "stop", "")

    def stopping(trial, scale=1, rate=0):
        if trial.seed == 3 and stop.exists():
            raise KeyboardInterrupt
        return train(trial, scale)

    study = Study(
        stopping, ["Uniform", "RankBased", "LAP"], seeds=[7, 1], max_seeds=5, controls=True,
        tasks={"a": {}, "b": {"scale": 2}}, tune={"seeds": 1, "rate": [0]},
        baseline=["uniform", "rank-based"],
    )  # fmt: skip
    with pytest.raises(KeyboardInterrupt):
        run(study, tmp_path / "a")
    stop.unlink()
    results = run(study, tmp_path / "a")
    assert_same_tables(results, run(study, tmp_path / "b"))
    assert results.table("runs").seed.tolist() == [7, 1, 0, 2, 3] * 14
    assert results.scorecard()[["arm", "baseline"]].to_numpy().tolist() == 2 * [
        ["lap", "uniform"], ["lap", "rank-based"],
    ]  # fmt: skip
    assert "no longer holds" not in " ".join(results.findings())


def test_seeds_added_by_hand_void_the_error_rate(tmp_path):
    def opening(seeds, arms=2):
        return run(Study(train, ARMS[:arms], seeds=seeds), tmp_path).findings()[0]

    assert not any("max_seeds" in opening(*plan) for plan in [(1,), (5,), (5, 3)])
    for seeds in (10, 10, 15):
        assert "on 5 seeds, so the error rate of 5% no longer holds" in opening(seeds)
    assert "max_seeds" in opening(15) and "max_seeds" not in opening(5)


def test_max_seeds_in_a_file(tmp_path):
    path = write(tmp_path / "s.toml", 'workload = "cliffwalk"\nseeds = 10\nmax_seeds = 50')
    assert read(path).size == "5 arms × 10 seeds, up to 50"
    assert read(path, seeds=2).size == "5 arms × 2 seeds"
    with pytest.raises(ValueError, match="beside 10 seeds, max_seeds must be at least 10"):
        Study("cliffwalk", max_seeds=5)
