import numpy as np
import pytest

import pertools as pt
from pertools.study import Arm, Cliffwalk, Custom, NoisyChain, Study, dry_run, read
from tests.study.helpers import run, tiny, write


def labels(study):
    return [point.label for point in study.points]


def from_text(tmp_path, text):
    return read(write(tmp_path / "study.toml", text))


def test_a_grid_covers_scheme_buffer_and_workload_and_skips_arms_without_the_setting():
    study = tiny(grid={"alpha": [0.5, 1], "capacity": [8], "step_size": np.array([0.1, 0.2])})
    assert labels(study) == [
        "uniform capacity=8 step_size=0.1",
        "uniform capacity=8 step_size=0.2",
        "proportional alpha=0.5 capacity=8 step_size=0.1",
        "proportional alpha=0.5 capacity=8 step_size=0.2",
        "proportional alpha=1 capacity=8 step_size=0.1",
        "proportional alpha=1 capacity=8 step_size=0.2",
    ]
    last = study.points[-1]
    assert (last.scheme, last.buffer.capacity) == (pt.Proportional(alpha=1), 8)
    assert last.workload == Cliffwalk(states=3, batch_size=2, step_size=0.2)
    assert study.baselines[last.label] == "uniform capacity=8 step_size=0.2"


def test_an_arms_own_settings_hold_against_the_grid():
    fixed = Arm("fixed", pt.RankBased(), alpha=0.9, batch_size=4, refresh_every=1)
    study = tiny([fixed, Arm("own", "Proportional", grid={"alpha": [0.1]}), "DictPriority"],
                 grid={"alpha": [0.2, 0.3]})  # fmt: skip
    assert labels(study) == [
        "fixed", "own alpha=0.1", "dict-priority alpha=0.2", "dict-priority alpha=0.3",
    ]  # fmt: skip
    point = study.points[0]
    assert (point.scheme.alpha, point.workload.batch_size, point.buffer.refresh_every) == (
        0.9,
        4,
        1,
    )


def test_runs_go_seed_by_seed():
    assert tiny(seeds=[7, 3]).runs() == [
        ("uniform", 7), ("proportional", 7), ("uniform", 3), ("proportional", 3),
    ]  # fmt: skip


def test_the_built_in_study_has_the_five_base_schemes_and_weights_that_matter():
    points = read().points[::7]
    assert [type(point.scheme) for point in points] == [
        pt.Uniform, pt.Proportional, pt.RankBased, pt.DequePriority, pt.DictPriority,
    ]  # fmt: skip
    assert points[0].workload.batch_size > 1


def test_a_file_and_python_say_the_same(tmp_path):
    in_file = from_text(
        tmp_path,
        """
        seeds = 1
        [workload]
        type = "cliffwalk"
        states = 3
        [grid]
        scheme.clip = [1, "none"]
        [[arms]]
        name = "annealed"
        scheme = "rank_based"
        beta = { type = "Linear", start = 0.4, end = 1, steps = 1e2 }
        workload.batch_size = 2
        """,
    )
    arms = {"annealed": pt.RankBased(beta=pt.Linear(0.4, 1.0, 100))}
    in_python = Study(Cliffwalk(states=3, batch_size=2), arms, grid={"clip": [1.0, None]}, seeds=1)
    assert in_file.points == in_python.points
    run(in_file, tmp_path / "out")
    assert {line.state for line in dry_run(in_python, tmp_path / "out")} == {"stored"}


WORKLOAD = '[workload]\ntype = "cliffwalk"\n'
ARM = WORKLOAD + '[[arms]]\nscheme = "Proportional"\n'


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("seed = 3\n" + WORKLOAD, "did you mean 'seeds'"),
        (WORKLOAD + "batchsize = 3", "did you mean 'batch_size'"),
        (WORKLOAD + "STATES = 3", "did you mean 'states'"),
        ('[workload]\ntype = "clifwalk"', "did you mean 'cliffwalk'"),
        (ARM + "alhpa = 1", "did you mean 'alpha'"),
        (ARM + 'draw = "idd"', "did you mean 'iid'"),
        (WORKLOAD + '[[arms]]\nscheme = "Proportionl"', "did you mean 'Proportional'"),
        (WORKLOAD + '[[arms]]\nshceme = "Proportional"', "'shceme'.* needs a scheme"),
        (WORKLOAD + "[grid]\ncapacty = [1]", "did you mean 'capacity'"),
        (WORKLOAD + "[buffer]\ncapacty = 1", "did you mean 'capacity'"),
        (WORKLOAD + "[recorder]\nmicroscop = true", "did you mean 'microscope'"),
        ('baseline = "unifrom"\n' + WORKLOAD, "did you mean 'uniform'"),
        (WORKLOAD + "states = 40", "Cliffwalk of 40 states.*GiB"),
        (WORKLOAD + "states = 1e9", "at most 62"),
        (WORKLOAD + "batch_size = 1e12", "batch_size of 1,000,000,000,000 needs"),
        (WORKLOAD + "[buffer]\ncapacity = 1e13", "capacity of 10,000,000,000,000 needs"),
        (WORKLOAD + "[grid]\nstates = [4, 40]", "40 states"),
        ("seeds = 1e12\n" + WORKLOAD, "seeds must be at most"),
        ("seeds = 0\n" + WORKLOAD, "at least 1"),
        ("seeds = [1, 1]\n" + WORKLOAD, "different seeds"),
        (WORKLOAD + "[grid]\nalpha = []", "no values"),
        (WORKLOAD + "[grid]\nalpha = 0.5", "must be a list"),
        (WORKLOAD + "[grid]\nalpha = [1, 1.0]", "list each value"),
        (ARM + "alpha = 1\n[grid]\nalpha = [0.5]", "changes nothing"),
        (ARM + "alpha = -1", "arm 'proportional': alpha must be at least 0"),
        (ARM + 'states = 2\nbatch_size = 7\ndraw = "without_replacement"', "from 6 items"),
        (WORKLOAD + '[arms]\nscheme = "Uniform"', "double brackets"),
        (WORKLOAD + '[[arms]]\nscheme = "Linear"', "not a scheme"),
        (WORKLOAD + '[[arms]]\nscheme = "absent_module:Mine"', "cannot import"),
        ('[workload]\ntype = "train.py:main"', "not an import path"),
        ("[workload]\ntype = “cliffwalk”", "line 2.*type = “cliffwalk”"),
        ("version = 2\n" + WORKLOAD, "later version"),
        ("", r"needs a \[workload\]"),
    ],
)
def test_a_mistake_is_refused_with_its_cause(tmp_path, text, message):
    with pytest.raises((ValueError, TypeError), match=message):
        from_text(tmp_path, text)


def test_an_absurd_grid_is_counted_not_expanded():
    grid = {name: range(1, 10**6) for name in ("alpha", "beta", "eps", "batch_size")}
    with pytest.raises(ValueError, match="999,996,000,005,999,996,000,001 arms"):
        Study(NoisyChain(), ["Proportional"], grid=grid)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_a_file_from_windows_reads_like_a_clean_one(tmp_path, encoding):
    path = tmp_path / "study.toml"
    path.write_bytes(('name = "café"\n' + ARM).replace("\n", "\r\n").encode(encoding))
    assert (read(path).name, labels(read(path))) == ("café", ["proportional"])


def test_a_name_that_two_owners_share_must_be_qualified(tmp_path):
    def train(trial, alpha=1.0):
        return alpha + trial.scheme.alpha

    with pytest.raises(ValueError, match=r"write scheme\.alpha or workload\.alpha"):
        Study(train, ["Proportional"], grid={"alpha": [2]})
    study = Study(Custom(train), ["Proportional"], grid={"workload.alpha": [2]}, seeds=1)
    results = run(study, tmp_path)
    row = results.table("runs").iloc[0]
    assert (row.score, row.alpha, row.workload_alpha) == (2.6, 0.6, 2)
    assert results.meta["factors"] == ["workload_alpha"]


def test_a_librarys_preset_is_an_arm():
    study = tiny(["cpprb", Arm("steep", "presets.tianshou", alpha=1)])
    assert labels(study) == ["cpprb", "steep"]
    assert [p.scheme for p in study.points] == [pt.presets.cpprb(), pt.presets.tianshou(alpha=1)]


def test_a_file_takes_fade(tmp_path):
    study = from_text(
        tmp_path,
        """
        seeds = 1
        workload = { type = "noisy_chain", updates = 20 }
        arms = ["Proportional", { scheme = "Uniform", fade = { type = "Fade", half_life = 9 } }]
        grid.fade = ["none", { type = "Fade", half_life = 2, clock = "sample" }]
        """,
    )
    fades = [None, pt.Fade(2, clock="sample"), pt.Fade(9)]
    assert [point.scheme.fade for point in study.points] == fades
    runs = run(study, tmp_path / "out").table("runs")
    assert runs.fade.isna().tolist() == [True, False, False]
    assert runs.score.nunique() == 3


def test_a_workloads_fade_is_a_shared_name_like_any_other():
    def train(trial, fade=1):
        return fade

    with pytest.raises(ValueError, match=r"write scheme\.fade or workload\.fade"):
        Study(train, ["Proportional"], grid={"fade": [2]})
