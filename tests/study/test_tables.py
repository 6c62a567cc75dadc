import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure

from pertools import plots, study
from pertools.cli import main
from pertools.plots import page
from tests.study.helpers import run, write
from tests.study.test_claims import runs_of

NOISE = np.random.default_rng(0).normal(size=(2, 3, 40))
WANDB = """\
"Name","State","Notes","User","Tags","Created","algo","seed","eval/return"
"brisk-sun-1","finished","-","","","2025-01-02T10:00:00.000Z","uniform","1","10.5"
"calm-sea-2","finished","lr, again","","a, b","2025-01-02T10:01:00.000Z","uniform","2","11"
"dark-fog-3","crashed","-","","","2025-01-02T10:02:00.000Z","PER","1","99"
"easy-elm-4","finished","-","","","2025-01-02T10:03:00.000Z","PER","2",""
"fair-oak-5","finished","-","","","2025-01-02T10:04:00.000Z","PER","3","-1.25"
"""
CHART = """\
"Step","calm-sea-2 - ret","calm-sea-2 - ret__MIN","calm-sea-2 - ret__MAX","fair-oak-5 - ret",\
"fair-oak-5 - ret__MIN","fair-oak-5 - ret__MAX"
"0","1","1","1","","",""
"5","2","2","2","3","3","3"
"""


@pytest.fixture(autouse=True)
def no_figures(monkeypatch):
    monkeypatch.setattr(page.Page, "figure", lambda *_, **__: None)


def results_of(folder, runs, *curves, **options):
    return study.from_tables(runs, *curves, out=folder / "out", **{"report": False, **options})


def findings(folder, base, arm, **options):
    runs = runs_of(base=base, arm=arm)
    runs = runs.assign(task=runs.task.map(dict(enumerate("abc"))))
    runs = runs if np.ndim(base) > 1 else runs.drop(columns="task")
    return results_of(folder, runs, **options).findings()


def test_a_task_where_the_verdict_reverses_comes_first(tmp_path):
    base, arm = 100 + NOISE[0] / 9, [[105], [105], [10]] + NOISE[1] / 9
    found = findings(tmp_path, base, arm)
    assert found[0] == "The result differs by task: arm is worse than base on c (9.96 against 100)."
    assert any(sentence.startswith("arm is better than base") for sentence in found[1:])


@pytest.mark.parametrize(
    ("seeds", "shifts", "words"),
    [
        (4, [5, 5, -90], None),
        (6, [5, 5, -90], "arm is worse than base on c"),
        (40, [0, 2, -2], "arm is worse than base on c"),
        (6, [0, 0, 9], "arm is better than base on c"),
    ],
)
def test_a_task_is_named_whatever_the_pooled_verdict(seeds, shifts, words, tmp_path):
    base = NOISE[0, :, :seeds]
    found = " ".join(findings(tmp_path, base, base + np.transpose([shifts])))
    assert (words or "A verdict on a single task takes at least 5 seeds") in found


def test_a_mean_that_disagrees_comes_first(tmp_path):
    arm = np.where(np.arange(40) % 4, 103 + NOISE[1, 0] / 9, 0)
    found = findings(tmp_path, 100 + NOISE[0, 0] / 9, arm)
    assert found[0] == "arm beats base in most runs, but its mean is 23% lower."
    assert found[2].startswith("arm is better than base in score: +2.9")
    found = findings(tmp_path, 100 + NOISE[0, 0] / 9, arm, higher_is_better=False)
    assert found[0] == "arm loses to base in most runs, but its mean is 23% lower."


def test_failed_runs_come_first(tmp_path):
    found = findings(tmp_path, NOISE[0], NOISE[1] + [[9], [9], [np.nan]])
    assert found[0].startswith("40 of 240 runs failed: all 40 of arm on c.")
    assert all(
        "40 failed runs" in sentence for sentence in found if "arm is better than" in sentence
    )
    found = findings(tmp_path, np.where(np.arange(40) % 4, np.nan, NOISE[0, 0]), NOISE[1, 0])
    assert found[0].startswith("30 of 80 runs failed: 30 of 40 of base.")
    assert "is better" not in " ".join(found)


def test_only_shared_tasks_are_pooled(tmp_path):
    runs = runs_of(base=NOISE[0] + [[0], [0], [-90]], arm=NOISE[1, :2] - 9)
    results = results_of(tmp_path, runs, ranges=dict.fromkeys(range(3), (-100, 0)), report=True)
    assert results.findings()[0] == "Not every arm has runs on 2, so results pool only 0 and 1."
    assert pd.read_csv(results.folder / "tables/summary.csv").arm.tolist() == ["base", "arm"]


def test_too_few_seeds_for_the_number_of_rows_are_named(tmp_path):
    runs = runs_of(**{str(arm): np.arange(5) + 9 * arm for arm in range(8)}).drop(columns="task")
    assert "at least 6 seeds with 7 comparisons" in results_of(tmp_path, runs).findings()[0]


def test_the_paper_gets_a_table_and_a_method(tmp_path):
    scores = {
        "a_1": [[2.0] * 12, [-4.0] * 12],
        "b": NOISE[0, :2, :12],
        "50% & c": NOISE[1, :2, :12],
    }
    scores["50% & c"] = scores["50% & c"] + 20
    runs = runs_of(**scores)
    results = results_of(tmp_path, runs, baseline=["a_1", "b"], report=True, score_label="$ won")
    table = (results.folder / "tables/paper.tex").read_text().splitlines()
    assert r" & a\_1 (a) & b (b) & 50\% \& c \\" in table
    (row,) = (line for line in table if line.startswith("1 & "))
    assert row.startswith("1 & $-$4 & ") and row.endswith(r"$^{+a +b}$ \\")
    assert r"\$ won" in table[2]
    method = " ".join((results.folder / "tables/method.tex").read_text().split())
    assert "3 arms on 2 tasks, with 12 seeds each" in method and "paired by seed" in method
    assert r"level of 0.00833, which is 5\% shared among 6 comparisons" in method
    assert results.scorecard().baseline.tolist() == ["a_1", "b"] * 2


def test_the_command_and_the_report_give_one_number(tmp_path, capsys):
    scores = [100, 110, 120, 130, 190, 240, 250, 900]  # Their median is 160, and their mean 255.
    runs_of(a=scores).drop(columns="task").to_csv(tmp_path / "runs.csv")
    assert main(["report", str(tmp_path / "runs.csv"), "--out", str(tmp_path / "out")]) == 0
    assert capsys.readouterr().out.splitlines()[3].split()[:2] == ["a", "170"]
    assert '<td>a</td><td class="number">170<' in (tmp_path / "out/report.html").read_text()


def test_the_command_reads_what_wandb_exports(tmp_path, capsys):
    runs, chart = write(tmp_path / "runs.csv", WANDB), write(tmp_path / "chart.csv", CHART)
    command = ["report", str(runs), "--out", str(tmp_path / "out"), "--curves", str(chart)]
    assert main(command) == 2
    assert "--arm COLUMN" in capsys.readouterr().err
    assert main([*command, "--arm", "algo", "--score", "eval/return", "--lower-is-better"]) == 0
    assert "2 of 5 runs failed" in capsys.readouterr().out
    results = study.load(tmp_path / "out")
    np.testing.assert_equal(
        results.table("runs").score.to_numpy(), [10.5, 11, np.nan, np.nan, -1.25]
    )
    assert results.table("curves").to_numpy().tolist() == [
        ["uniform", 2, 0, 1], ["uniform", 2, 5, 2], ["PER", 3, 5, 3],
    ]  # fmt: skip
    assert not results.meta["higher_is_better"]
    assert main(["report", str(tmp_path / "out")]) == 0


@pytest.mark.parametrize(
    "content",
    [
        "Results, March\r\n\r\nArm;Seed;Score\r\n0.5;01;1,5\r\n;;\r\nb;2,0;#N/A\r\n".encode(
            "utf-16"
        ),
        "\ufeff,arm,seed,score\n0,0.5,1,1.5\n,arm,seed,score\n0,b,2.0,nan\n".encode(),
        b"x,y,z,arm,score,seed\nq,q,q,0.5,15e-1,1\nx,y,z,arm,score,seed\nq,q,q,b,,2\n",
        pd.DataFrame({"arm": ["0.5", "b"], "seed": [1, 2], "score": [1.5, None]}).to_parquet(),
    ],
)
def test_a_file_reads_as_it_is_saved(content, tmp_path):
    (tmp_path / "scores").write_bytes(content)
    runs = results_of(tmp_path, tmp_path / "scores").table("runs", ["arm", "seed", "score"])
    assert runs.fillna({"score": -1}).to_numpy().tolist() == [["0.5", 1, 1.5], ["b", 2, -1]]


def test_frames_may_have_an_index_text_seeds_and_exploded_curves(tmp_path):
    runs = pd.DataFrame({"arm": "a", "seed": ["x", "x", "y"], "score": [1, 3, 5]})
    curves = runs[1:].assign(step=[["9", "10", "10"]] * 2, score=[[0, 1, 2]] * 2)
    means = runs.groupby(["arm", "seed"]).mean()
    results = results_of(tmp_path, means, curves.explode(["step", "score"]))
    assert results.table("runs", ["seed_name", "score"]).to_numpy().tolist() == [["x", 2], ["y", 5]]
    assert results.table("curves", ["step", "value"]).to_numpy().tolist() == [[9, 0], [10, 1.5]] * 2


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ("arm,seed,score,episode\na,1,2,0\na,1,3,1", {}, "lines 2 and 3 .* in 'score', 'episode'"),
        ("arm,seed,score,env\na,1,2,x\na,2,3,y", {}, "--task 'env'"),
        ("arm,seed,score\na,1,2\na,2,3x", {}, "line 3: '3x' under 'score'"),
        ("arm,seed,score\na,1,2\nTotal,,2", {}, "line 3: '' under 'seed' is empty"),
        ("arm,seed,score\na,1,2\na,2,3\nTotal,3,5", {}, "line 4: 'Total' .* a row of totals"),
        ("arm,seed,score,state\na,1,2,running", {}, "'running' .* not the state of a run that has"),
        ("arm,seed,reward\na,1,2", {}, "--score COLUMN"),
        ("arm,seed,score\n", {}, "no rows"),
        ("arm,seed,score\na,1,2", {"baseline": "b"}, "baseline 'b' is no arm"),
        ("arm,seed,score\na,1,2", {"higher": True}, "no setting 'higher'"),
        ("arm,seed,score,task\na,1,2,x", {"ranges": {"y": [0, 1]}}, "ranges has 'y'"),
        ("arm,seed,score,task\na,1,2,x\nb,1,2,y", {}, "no task has runs of every arm"),
    ],
)
def test_a_mistake_is_named_and_nothing_is_written(content, options, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        results_of(tmp_path, write(tmp_path / "runs.csv", content), **options)
    assert not (tmp_path / "out").exists()


def test_a_study_that_was_run_is_not_overwritten(tmp_path):
    run(study.Study(lambda trial: 1, ["Uniform"], seeds=1), tmp_path / "out")
    with pytest.raises(ValueError, match="holds a study that pertools ran"):
        results_of(tmp_path, runs_of(a=[1]))


def test_figures_of_scores_take_results(tmp_path):
    runs = pd.DataFrame({"arm": list("aaaabbbb"), "seed": [0, 1, 2, 3] * 2, "score": range(8)})
    results = study.from_tables(runs, out=tmp_path, score_label="regret", higher_is_better=False)
    ax = plots.comparison(results, Figure().add_subplot())
    assert (ax.get_xlabel(), ax.collections[1].get_offsets()[:, 0].tolist()) == (
        "regret",
        [1.5, 5.5],
    )
    ax = plots.comparison({"old": results, "new": results}, Figure().add_subplot())
    assert [text.get_text() for text in ax.get_yticklabels()] == [
        "old: a",
        "old: b",
        "new: a",
        "new: b",
    ]
