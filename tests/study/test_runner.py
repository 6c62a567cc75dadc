import gc
import json
import os
import pickle
import random
import types
import weakref
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
import pytest

import pertools as pt
from pertools.study import Arm, Cliffwalk, Custom, Study, Trace, dry_run, load
from pertools.study.folder import claim
from pertools.study.running import manifest
from pertools.study.running.execute import execute
from pertools.support.checks import memory_limit
from tests.study.helpers import QUIET, assert_same_tables, one_run, run, stored, tiny, write


def states(study, out):
    return [line.state for line in dry_run(study, out)]


def test_every_table_has_the_arms_settings_and_the_same_seed_gives_the_same_tables(tmp_path):
    annealed = pt.Proportional(beta=pt.Linear(0.4, 1, 10))
    study = tiny([pt.Uniform(), annealed], grid={"capacity": [14, 20]})
    results = run(study, tmp_path / "a")
    assert {"runs", "timings", "curves", "batches", "items", "staleness"} <= set(results.names)
    for name in results.names:
        table = pd.read_parquet(results.folder / f"{name}.parquet")
        assert {"arm", "seed", "name", "scheme", "alpha", "capacity", "states"} <= set(table)
        assert set(zip(table.arm, table.seed, strict=True)) == set(study.runs())
        assert (table.arm.str.split("=").str[1].astype(int) == table.capacity).all()
    batches = results.table("batches").query("name == 'proportional'")
    assert (batches.beta.min(), batches.beta.max()) == (0.4, 1)
    assert set(batches.beta_setting) == {repr(annealed.beta)}
    uniform = results.table("runs").query("name == 'uniform'")
    np.testing.assert_allclose(uniform[["ess_fraction", "weight_mean"]], 1)
    assert uniform.score.nunique() > 1
    assert results.meta["versions"]["numpy"] == np.__version__
    assert_same_tables(results, run(study, tmp_path / "b"))


def test_watching_changes_no_result(tmp_path):
    watched, plain = run(tiny(), tmp_path / "a"), run(tiny(recorder=QUIET), tmp_path / "b")
    pd.testing.assert_frame_equal(watched.table("curves"), plain.table("curves"), check_exact=True)
    assert plain.names == ["runs", "timings", "curves"]


def test_more_seeds_and_arms_run_only_what_is_new(tmp_path):
    run(tiny(), tmp_path / "a")
    before = stored(tmp_path / "a")
    larger = tiny(["RankBased", Arm("renamed", "Uniform"), "Proportional"], seeds=3)
    assert states(larger, tmp_path / "a") == ["new", "stored", "stored"] * 2 + ["new"] * 3
    resumed = run(larger, tmp_path / "a")
    assert before.items() < stored(tmp_path / "a").items()
    assert len(stored(tmp_path / "a")) == 9
    assert_same_tables(resumed, run(larger, tmp_path / "b"))


def test_a_changed_study_never_mixes_with_the_old(tmp_path):
    run(tiny(), tmp_path / "a")
    notes = write(tmp_path / "a" / "notes.parquet", "the user's own")
    changed = Study(Cliffwalk(states=4), ["Uniform"], seeds=1, recorder=QUIET)
    assert_same_tables(run(changed, tmp_path / "a"), run(changed, tmp_path / "b"))
    assert not (tmp_path / "a" / "batches.parquet").exists()
    assert notes.exists()
    assert set(states(tiny(), tmp_path / "a")) == {"stored"}


def test_a_traces_content_counts_and_its_name_does_not(tmp_path):
    def study(name, text):
        return Study(Trace(write(tmp_path / name, text)), ["Uniform"], seeds=1)

    run(study("a.csv", "1\n2\n"), tmp_path / "out")
    assert states(study("b.csv", "td_error\n1.0\n2.0\n"), tmp_path / "out") == ["stored"]
    assert states(study("a.csv", "1\n3\n"), tmp_path / "out") == ["new"]


MINE = """
    from dataclasses import dataclass
    import pertools as pt
    from my_constants import POWER

    @dataclass(frozen=True)
    class Tiring(pt.Scheme):
        rate: float = 1.0

        def mass(self, items):
            return items.priority**self.alpha / (1 + self.rate * items.replays) ** POWER
"""
OWN_SCHEME = """
    seeds = 1
    workload = { type = "cliffwalk", states = 3 }
    arms = ["Uniform", { scheme = "my_scheme:Tiring", grid.rate = [0.5] }]
"""


def test_an_own_scheme_runs_by_import_path_and_an_edit_to_what_it_imports_is_seen(tmp_path):
    write(tmp_path / "my_constants.py", "POWER = 1")
    write(tmp_path / "my_scheme.py", MINE)
    path = write(tmp_path / "study.toml", OWN_SCHEME)
    row = run(path, tmp_path / "out").table("runs").iloc[1]
    assert (row.arm, row.scheme, row.rate, row.status) == ("tiring rate=0.5", "Tiring", 0.5, "ok")
    write(tmp_path / "my_scheme.py", MINE)
    assert states(path, tmp_path / "out") == ["stored", "stored"]
    write(tmp_path / "my_constants.py", "POWER = 2")
    assert states(path, tmp_path / "out") == ["stored", "new"]


@pytest.mark.parametrize(
    ("old", "new", "state"),
    [
        ("GAIN = 2", "GAIN = 3", "new"),
        ("x + 1", "x + 2", "new"),
        ("[1, 2]", "[1, 3]", "new"),
        ("SEEDS = 1", "SEEDS = 9", "stored"),
    ],
)
def test_a_notebooks_function_is_known_by_its_code_and_what_it_names(tmp_path, old, new, state):
    cell = (
        "SEEDS = 1\nGAIN = 2\nSIZES = {'net': [1, 2]}\ndef helper(x): return x + 1\n"
        "def train(trial): return GAIN * helper(len(SIZES))"
    )

    def study(source):
        exec(source, names := {"__name__": "__main__"})
        return Study(names["train"], ["Uniform"], seeds=1)

    run(study(cell), tmp_path)
    assert states(study(cell.replace(old, new)), tmp_path) == [state]


def test_an_own_function_gets_its_settings_a_buffer_and_seeded_globals(tmp_path):
    def train(trial, steps, gain=2.0):
        buffer = trial.buffer(99, true_errors=lambda data: data["x"])
        for step in range(steps):
            buffer.add({"x": float(step)})
            batch = buffer.sample(2)
            buffer.update(batch.ids, batch.data["x"])
            trial.log(step, gain * step)
        return {"score": np.float32(gain), "held": len(buffer), "luck": random.random(), "gain": 7}

    before = random.getstate()
    study = Study(Custom(train, steps=5000), ["RankBased"], buffer={"capacity": 10}, seeds=[4])
    results = run(study, tmp_path)
    row = results.table("runs").iloc[0]
    assert (row.score, row.held, row.gain, row.gain_returned) == (2, 10, 2, 7)
    assert row.luck == random.Random(4).random()
    assert random.getstate() == before
    assert results.table("curves").step.tolist() == [*range(0, 5000, 4), 4999]
    with pytest.raises(ValueError, match="did you mean 'steps'"):
        Custom(train, step=3)
    with pytest.raises(ValueError, match="needs a value for steps"):
        Study(train)


def test_failures_are_kept_as_rows_and_tried_again(tmp_path):
    cure = tmp_path / "cure"

    def train(trial):
        if trial.seed == 1 and not cure.exists():
            raise RuntimeError("out of luck")
        return [1.0, 2.0, float("nan"), None][trial.seed]

    study = Study(train, ["Uniform"], seeds=4)
    runs = run(study, tmp_path / "out").table("runs")
    assert runs.status.tolist() == ["ok", "failed", "failed", "failed"]
    assert runs.score.isna().tolist() == [False, True, True, True]
    assert runs.error[1] == "RuntimeError: out of luck"
    assert "score is nan" in runs.error[2] and "return a number" in runs.error[3]
    assert "in train" in (tmp_path / "out" / "failures.txt").read_text()
    cure.touch()
    assert run(study, tmp_path / "out").table("runs").score[1] == 2


def test_an_interrupted_study_loads_what_had_finished(tmp_path):
    def train(trial):
        if trial.seed == 2:
            raise KeyboardInterrupt
        return trial.seed

    with pytest.raises(KeyboardInterrupt):
        run(Study(train, ["Uniform"], seeds=4), tmp_path)
    results = load(tmp_path)
    assert results.table("runs").score.tolist() == [0, 1]
    assert (results.meta["finished"], results.meta["planned"]) == (2, 4)


def test_a_damaged_run_is_run_again(tmp_path):
    whole = run(tiny(), tmp_path / "a").table("runs")
    first, second, *_ = (tmp_path / "a" / "runs").iterdir()
    first.write_bytes(b"")
    second.write_bytes(second.read_bytes()[:100] + bytes(400) + second.read_bytes()[500:])
    assert states(tiny(), tmp_path / "a").count("new") == 2
    pd.testing.assert_frame_equal(run(tiny(), tmp_path / "a").table("runs"), whole)


@pytest.mark.parametrize("name", ["thesis.tex", "study.json", "runs.parquet"])
def test_a_folder_that_is_not_ours_is_left_alone(tmp_path, name):
    write(tmp_path / name, '{"mine": 1}')
    with pytest.raises(FileExistsError, match="not a pertools results folder"):
        run(tiny(), tmp_path)
    assert [(p.name, p.read_text()) for p in tmp_path.iterdir()] == [(name, '{"mine": 1}')]


def test_a_second_writer_is_refused(tmp_path):
    before = run(tiny(), tmp_path).meta
    with claim(tmp_path), pytest.raises(BlockingIOError, match="another pertools process"):
        run(tiny(seeds=3), tmp_path)
    assert load(tmp_path).meta == before


def test_a_later_format_is_refused(tmp_path):
    meta = run(tiny(), tmp_path).meta
    (tmp_path / "study.json").write_text(json.dumps({**meta, "version": 2}))
    with pytest.raises(ValueError, match="later version"):
        load(tmp_path)


def test_tables_longer_than_one_write_keep_each_rows_arm(tmp_path):
    def train(trial, level=0):
        trial.log(0.5 if trial.seed == 99 else 1, 1000 * level + trial.seed)
        return 0

    study = Study(train, ["Uniform"], grid={"level": [1, 2, 3]}, seeds=100)
    curves = run(study, tmp_path).table("curves")
    assert len(curves) == 300
    assert (curves.value == 1000 * curves.level + curves.seed).all()
    assert set(curves.step) == {0.5, 1}


def test_a_dry_run_writes_nothing(tmp_path):
    assert states(tiny(tune={"step_size": [0.1, 1]}), tmp_path / "out") == ["new"] * 2 * (2 + 2 * 3)
    assert not (tmp_path / "out").exists()


def test_a_training_function_can_checkpoint_its_buffer(tmp_path):
    def train(trial):
        buffer = trial.buffer(8, true_errors=lambda data: data["x"], every=1, min_size=2)
        buffer.extend({"x": np.arange(5.0)})
        buffer.save(tmp_path / "checkpoint")
        copies = pt.ReplayBuffer.load(tmp_path / "checkpoint"), pickle.loads(pickle.dumps(buffer))
        wanted = buffer.sample(20).ids
        return sum(np.array_equal(copy.sample(20).ids, wanted) for copy in copies)

    assert one_run(train, pt.Uniform(), tmp_path / "out", buffer={"refresh_every": 2}).score == 2


@pytest.mark.parametrize("fail", [False, True])
def test_each_runs_buffer_is_freed_before_the_next_run(tmp_path, fail):
    earlier, alive = [], []

    class Agent:
        def errors(self, data):
            return data["x"]

    def train(trial):
        alive.append(sum(buffer() is not None for buffer in earlier))
        agent = Agent()
        agent.buffer = trial.buffer(4, true_errors=agent.errors)
        agent.buffer.add({"x": 1.0})
        earlier.append(weakref.ref(agent.buffer))
        return 1 / (not fail)

    gc.disable()
    try:
        run(Study(train, ["Uniform"], seeds=3), tmp_path)
    finally:
        gc.enable()
    assert alive == [0, 0, 0]


def test_sizes_are_held_against_the_memory_of_the_place_that_runs_them(tmp_path, monkeypatch):
    small = types.SimpleNamespace(total=10**9)
    monkeypatch.setattr("psutil.virtual_memory", lambda: small)
    memory_limit.cache_clear()
    try:
        study = tiny(buffer={"capacity": 10**7})
        with pytest.raises(ValueError, match=r"10,000,000 needs 2\.1 GB.*limit is 1\.0 GB"):
            run(study, tmp_path / "out")
        assert not (tmp_path / "out").exists()
        assert len(dry_run(study, ray="auto")) == 4
        with pytest.raises(ValueError, match=r"limit is 2\.0 GB"):
            dry_run(tiny(buffer={"capacity": 10**7}, resources={"memory": 2e9}), ray="auto")
        # What a worker does with a run that it is sent.
        assert "limit is 1.0 GB" in execute(study.points[0], 0, study.recorder).row["error"]
    finally:
        memory_limit.cache_clear()


def test_runs_stored_before_the_corrections_of_version_0_2_are_not_reused():
    folder = Path(__file__).parents[1] / "compatibility" / "format_1"
    assert states(folder / "study.toml", folder / "results") == ["new"] * 6


def test_no_file_is_replaced_or_deleted_while_it_is_open(tmp_path, monkeypatch):
    def like_windows(call):
        def checked(*paths, **options):
            held = {file.path for file in psutil.Process().open_files()}
            assert not {str(path) for path in paths if not str(path).endswith("lock")} & held
            return call(*paths, **options)

        return checked

    for name in ("replace", "unlink"):
        monkeypatch.setattr(os, name, like_windows(getattr(os, name)))
    run(tiny(seeds=1), tmp_path).table("runs")
    assert len(run(tiny(), tmp_path).table("runs")) == 4


def test_groups_reach_the_tables(tmp_path):
    def train(trial):
        buffer = trial.buffer(200, every=2)
        buffer.extend({"kind": [0, 0, 0, 7], "done": [False, True, True, True]})
        return sum(np.count_nonzero(buffer.sample(5).data["kind"]) for _ in range(6))

    def many(trial):
        buffer = trial.buffer(999)
        buffer.extend({"kind": np.arange(999)})
        return len(buffer.sample(999).ids)

    results = run(Study(train, ["Uniform"], seeds=2, recorder={"by": ["kind", "done"]}), tmp_path)
    sevens = results.table("groups").query("by == 'kind' and group == '7'")
    assert sevens.groupby("seed").draws.sum().tolist() == results.table("runs").score.tolist()
    assert set(sevens.stored) == {0.25}
    runs = run(Study(many, ["Uniform"], seeds=1, recorder={"by": "kind"}), tmp_path).table("runs")
    assert "'kind'" in runs.error[0] and "256" in runs.error[0]


def test_a_training_function_can_use_signals_fading_pins_and_episodes(tmp_path):
    @dataclass(frozen=True)
    class Doubt(pt.Scheme):
        signals = {"std": 1.0}  # noqa: RUF012
        depends_on = ("std",)

        def mass(self, items):
            return items.std

    def train(trial):
        buffer = trial.buffer(3, episodes=pt.Episodes(), true_errors=lambda data: data["x"])
        buffer.add({"x": 0.0, "done": True}, pinned=True, signals={"std": 4.0})
        for x in (1.0, 2.0, 3.0):
            buffer.add({"x": x, "done": False})
        batch = buffer.sample(64, view=pt.Window(2))
        buffer.update(batch.ids, None, signals={"std": np.ones(64)})
        pinned = batch.data["x"][:, 0] == 0
        return {"score": batch.probabilities[pinned][0], "on": batch.data["mask"][pinned, 1].any()}

    row = one_run(train, Doubt(fade=pt.Fade(1)), tmp_path)
    assert (row.score, row.on) == (pytest.approx(0.5 / (0.5 + 0.5 + 1)), False)


def test_a_runs_buffer_in_a_mix_is_recorded_and_refreshed(tmp_path):
    def train(trial):
        own = trial.buffer(2, true_errors=lambda data: data["x"])
        demos = pt.ReplayBuffer(1)
        own.extend({"x": [1.0, 3.0]}, [1, 1])
        demos.add({"x": 9.0})
        batch = pt.Mix({"own": own, "demos": demos}, seed=trial.seed).sample(64)
        return batch.probabilities[batch.data["x"] == 3][0]

    row = one_run(train, pt.Proportional(alpha=1, eps=0), tmp_path, buffer={"refresh_every": 1})
    assert row.score == pytest.approx(0.5 * 0.75)
    assert pt.study.load(tmp_path).table("batches").step.tolist() == [0]


def test_a_training_function_declares_where_its_episodes_end(tmp_path):
    def train(trial, **options):
        buffer = trial.buffer(20, **options)
        steps = {"obs": np.zeros(20), "next_obs": np.ones(20), "over": np.arange(20) == 17}
        buffer.update(buffer.extend(steps, np.zeros(20))[-1:], [1000.0])
        return np.count_nonzero(buffer.sampler.columns()["priority"] > 1)

    declared = Custom(train, end_flags={"over": "done"}, check_gaps=False)
    assert one_run(declared, pt.PSER(), tmp_path).score == 2
    assert "end_flags=" in run(Study(train, ["PSER"], seeds=1), tmp_path).table("runs").error[0]


@pytest.mark.parametrize("in_a_script", [False, True])
def test_an_edited_helper_elsewhere_on_the_path_counts(in_a_script, tmp_path, monkeypatch):
    source = "def train(trial):\n    import far_helper\n    return far_helper.score()"
    write(tmp_path / "code" / "near.py", source)
    script = {"__name__": "__main__"}
    exec(source, script)

    def score(value):
        write(tmp_path / "lib" / "far_values.py", f"SCORE = {value}")
        write(
            tmp_path / "lib" / "far_helper.py",
            "from far_values import SCORE\nscore = SCORE.__abs__",
        )
        for folder in ("code", "lib"):
            monkeypatch.syspath_prepend(tmp_path / folder)
        workload = script["train"] if in_a_script else "near:train"
        return run(Study(workload, ["Uniform"], seeds=1), tmp_path / "out").table("runs").score[0]

    assert [score(1), score(2), score(1)] == [1, 2, 1]
    assert len(stored(tmp_path / "out")) == 2


def test_pertools_own_source_counts_unless_it_is_installed(tmp_path, monkeypatch):
    def version(folder, source):
        write(tmp_path / folder / "pertools" / "schemes" / "base.py", source)
        monkeypatch.setattr(pt, "__file__", str(tmp_path / folder / "pertools" / "__init__.py"))
        manifest.own_version.cache_clear()
        study = tiny()
        return manifest.Manifest(study).path(tmp_path, study.points[0], 0)

    try:
        assert version("checkout", "a = 1") != version("checkout", "a = 2")
        assert version("site-packages", "a = 1") == version("site-packages", "a = 2")
    finally:
        manifest.own_version.cache_clear()
