import importlib.util
import os
import shutil
import socket
import subprocess
import sys
import time

import psutil
import pytest

from experiments.local_ray import local_cluster
from pertools.study import Study, load, read
from tests.study.helpers import assert_same_tables, run, stored, write

USER_CODE = """
    import os, signal, time
    from dataclasses import dataclass
    from pathlib import Path

    import pertools as pt
    from threadpoolctl import threadpool_info
    from lab_helpers import STEPS

    @dataclass(frozen=True)
    class Squared(pt.Scheme):
        def mass(self, items):
            return items.priority**2

    def train(trial, folder):
        marks = Path(folder)
        (marks / f"pid-{os.getpid()}").touch()
        if trial.seed == 1 and isinstance(trial.scheme, Squared):
            if (marks / "always").exists():
                os.kill(os.getpid(), signal.SIGKILL)
            if (marks / "once").exists():
                (marks / "once").unlink()
                os.kill(os.getpid(), signal.SIGKILL)
        if trial.seed == 1 and (marks / "hang").exists():
            (marks / "hanging").touch()
            time.sleep(60)
        buffer = trial.buffer(16)
        for step in range(STEPS):
            buffer.add({"x": trial.rng.random()})
            batch = buffer.sample(4)
            buffer.update(batch.ids, batch.data["x"])
            trial.log(step, batch.data["x"].mean())
        threads = max(pool["num_threads"] for pool in threadpool_info())
        return {"score": batch.data["x"].sum(), "threads": threads}
"""


@pytest.fixture
def study_file(tmp_path):
    write(tmp_path / "code" / "lab_helpers.py", "STEPS = 20")
    write(tmp_path / "code" / "lab.py", USER_CODE)
    return write(
        tmp_path / "code" / "study.toml",
        f"""
        seeds = 3
        arms = ["RankBased", "lab:Squared"]
        workload = {{ type = "lab:train", folder = '{tmp_path}' }}
        """,
    )


def workers(folder):
    return {int(path.name[4:]) for path in folder.glob("pid-*")} - {os.getpid()}


def wait_for(condition):
    deadline = time.monotonic() + 180
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def test_on_cores_a_crash_loses_one_run_and_the_tables_equal_a_serial_runs(study_file, tmp_path):
    serial = run(study_file, tmp_path / "serial")
    (tmp_path / "always").touch()
    runs = run(study_file, tmp_path / "cores", jobs=2).table("runs")
    assert runs.status.tolist() == ["ok"] * 4 + ["failed", "ok"]
    assert "died" in runs.error[4]
    (tmp_path / "always").unlink()
    assert_same_tables(serial, run(study_file, tmp_path / "cores", jobs=2))
    assert workers(tmp_path)
    assert set(serial.table("runs").threads) == {1}

    # The pool is still warm, and must not go on with the code that it has imported.
    write(tmp_path / "code" / "lab_helpers.py", "STEPS = 7")
    write(tmp_path / "code" / "lab.py", USER_CODE)
    assert run(study_file, tmp_path / "cores", jobs=2).table("curves").step.max() == 6

    unimportable = Study(lambda trial: trial.seed**2, ["Uniform"], seeds=3)
    assert run(unimportable, tmp_path / "lambda", jobs=2).table("runs").score.tolist() == [0, 1, 4]


def test_a_killed_study_leaves_no_worker_and_resumes(study_file, tmp_path):
    out = tmp_path / "out"
    (tmp_path / "hang").touch()
    command = [sys.executable, "-m", "pertools", "run", study_file, "--out", out, "--jobs", "2"]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as driver:
        try:
            wait_for(lambda: (tmp_path / "hanging").exists() and len(stored(out)) == 2)
            with pytest.raises(BlockingIOError, match="another pertools process"):
                run(study_file, out)
            its_workers = [psutil.Process(pid) for pid in workers(tmp_path)]
        finally:
            driver.kill()
    wait_for(lambda: not any(map(is_alive, its_workers)))
    before = stored(out)
    (tmp_path / "hang").unlink()
    assert_same_tables(run(study_file, out), run(study_file, tmp_path / "whole"))
    assert before.items() < stored(out).items()


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.fixture(scope="module")
def local_ray():
    if not importlib.util.find_spec("ray"):
        pytest.skip("Ray is an extra")
    with local_cluster(nodes=1, cpus=2, gpus=1) as ray:
        yield ray


def test_on_ray_with_a_worker_killed_and_no_shared_files(
    local_ray, study_file, tmp_path, monkeypatch
):
    assert [node["NodeManagerAddress"] for node in local_ray.nodes()] == ["127.0.0.1"]
    write(tmp_path / "code" / "errors.csv", "1\n-2\n0.5\n4\n")
    trace_file = write(
        tmp_path / "code" / "t.toml",
        """
        arms = ["Uniform", "Proportional"]
        workload = { type = "trace", path = "errors.csv" }
        tasks = [{ name = "once" }, { name = "twice", passes = 2 }]
        tune = { seeds = 1, alpha = [0.5, 1] }
        """,
    )
    studies = {"own": read(study_file, seeds=2), "trace": read(trace_file, seeds=1)}
    serial = {name: run(study, tmp_path / name) for name, study in studies.items()}

    address = local_ray.get_runtime_context().gcs_address

    # The driver has read the code and the trace by the time it sends a run; then they go.
    def remote_without_files(*arguments, remote=local_ray.remote, **options):
        shutil.rmtree(tmp_path / "code", ignore_errors=True)
        return remote(*arguments, **options)

    monkeypatch.setattr(local_ray, "remote", remote_without_files)
    (tmp_path / "once").touch()
    for name, study in studies.items():
        assert_same_tables(serial[name], run(study, tmp_path / f"ray-{name}", ray=address, jobs=1))
    assert not (tmp_path / "once").exists() and not (tmp_path / "code").exists()
    assert len(workers(tmp_path)) >= 2


def test_on_ray_a_run_gets_its_gpu_and_is_given_up_after_four_tries(
    local_ray, tmp_path, monkeypatch
):
    def train(trial):
        import ray

        with open(tmp_path / f"tries-{trial.seed}", "a") as file:
            file.write("x")
        return {"score": 0, **ray.get_runtime_context().get_assigned_resources()}

    # The memory monitor is simulated. Ray repeats what it kills unless max_retries is 0.
    def remote(*arguments, remote=local_ray.remote, **options):
        assert options["max_retries"] == 0
        return remote(*arguments, **options)

    def get(result, get=local_ray.get):
        packed = get(result)
        if (tmp_path / "tries-1").exists():
            raise local_ray.exceptions.OutOfMemoryError("the node is running low on memory")
        return packed

    monkeypatch.setattr(local_ray, "remote", remote)
    monkeypatch.setattr(local_ray, "get", get)
    address = local_ray.get_runtime_context().gcs_address
    study = Study(train, ["Uniform"], seeds=[0], resources={"gpus": 0.5, "memory": 2**27})
    runs = run(study, tmp_path / "out", ray=address).table("runs")
    assert runs.loc[0, ["GPU", "memory"]].tolist() == [0.5, 2**27]
    # Without a GPU, for which Ray would start a new worker at each try.
    runs = run(Study(train, ["Uniform"], seeds=[1]), tmp_path / "out", ray=address).table("runs")
    assert "OutOfMemoryError, 4 times" in runs.error[0]
    assert (tmp_path / "tries-1").read_text() == "xxxx"


def test_on_ray_from_outside_the_cluster(local_ray, study_file, tmp_path):
    pytest.importorskip("grpc", reason="Ray's client is an extra")
    from ray.util.client.server.server import serve

    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    server = serve("127.0.0.1", port)
    command = ["run", study_file, "--seeds", "1", "--out", tmp_path / "out", "--no-report"]
    try:
        address = f"ray://127.0.0.1:{port}"
        subprocess.run([sys.executable, "-m", "pertools", *command, "--ray", address], check=True)
    finally:
        server.stop(0)
    assert workers(tmp_path)
    assert_same_tables(load(tmp_path / "out"), run(read(study_file, seeds=1), tmp_path / "here"))
