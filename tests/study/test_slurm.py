import os
import signal

import pytest

from pertools.study import Study, dry_run, running
from tests.study.helpers import run, tiny, write

submitit = pytest.importorskip("submitit")


def test_a_killed_job_is_a_run_still_to_do(tmp_path, monkeypatch):
    def local(*_):
        return submitit.LocalExecutor(tmp_path / "logs")

    def train(trial):
        if trial.seed and kill.exists():
            os.kill(os.getpid(), signal.SIGUSR2)  # Slurm's warning, and then the end.
            os.kill(os.getpid(), signal.SIGTERM)
        return trial.seed + 5

    monkeypatch.setattr(running, "executor", local)
    kill = write(tmp_path / "kill", "")
    study = Study(train, ["Uniform"], seeds=2)
    with pytest.warns(UserWarning, match="1 job ended without a result"):
        results = run(study, tmp_path / "out", slurm="any")
    assert results.findings()[0].startswith("The study is unfinished: 1 of 2 runs")
    assert [line.state for line in dry_run(study, tmp_path / "out")] == ["stored", "new"]
    kill.unlink()
    assert run(study, tmp_path / "out").table("runs").score.tolist() == [5, 6]


def test_the_array_asks_for_the_resources(tmp_path, monkeypatch):
    """A stand-in for sbatch keeps the script, and refuses it."""
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(OSError, match="no srun"):
        run(tiny(), tmp_path / "out", slurm="gpu")
    assert not (tmp_path / "out").exists()
    for name in ("srun", "sbatch"):
        script = f'#!/bin/sh\n/bin/cp "$1" {tmp_path}/asked\necho "no such partition" >&2\nexit 1'
        write(tmp_path / name, script).chmod(0o755)
    resources = {"cpus": 2, "gpus": 0.5, "memory": 2**31, "minutes": 90}
    with pytest.raises(OSError, match="Slurm refused the jobs: no such partition"):
        run(tiny(resources=resources), tmp_path / "out", slurm="gpu", jobs=3)
    asked = (tmp_path / "asked").read_text()
    flags = "array=0-3%3 partition=gpu time=90 cpus-per-task=2 gres=gpu:1 mem=2048M"
    assert [flag for flag in flags.split() if f"#SBATCH --{flag}\n" not in asked] == []
