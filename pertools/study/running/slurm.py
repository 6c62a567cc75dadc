"""Runs as Slurm job arrays, through submitit."""

import math
import signal
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pertools.study.running.backends import Finished, Parcel, Run, parcel, work
from pertools.study.running.usercode import Sources
from pertools.study.settings import Resources
from pertools.support.files import atomic_write

LOGS = "slurm"
# Slurm's default limit on an array. Clusters also limit a user's jobs, so arrays go one at a time.
ARRAY_SIZE = 1000
POLL_SECONDS = 1


def executor(folder: Path, partition: str, jobs: int | None, resources: Resources) -> Any:
    """Submits nothing yet, but refuses a machine without Slurm."""
    try:
        import submitit
    except ImportError:
        raise ImportError(
            "running on Slurm needs submitit: pip install 'pertools[slurm]'"
        ) from None
    if "%" in str(folder):
        raise ValueError(f"Slurm reads the % in {folder} as a pattern: choose another folder")
    try:
        made = submitit.SlurmExecutor(folder / LOGS)
    except RuntimeError:
        raise OSError("this machine has no srun: start the study on a Slurm login node") from None
    made.update_parameters(
        job_name="pertools",
        partition=partition,
        array_parallelism=jobs or ARRAY_SIZE,
        time=resources.minutes,
        cpus_per_task=math.ceil(resources.cpus),
        gres=f"gpu:{math.ceil(resources.gpus)}" if resources.gpus else None,
        mem=f"{math.ceil(resources.memory / 2**20)}M" if resources.memory else None,
        signal_delay_s=0,
    )
    return made


def on_slurm(
    runs: Sequence[Run], paths: Sequence[Path], sources: tuple[Sources, ...], executor: Any
) -> Finished:
    """A job that is killed or out of time yields nothing, so its run is still to do."""
    from submitit.core.utils import FailedJobError

    waiting: dict[int, Any] = {}
    try:
        for start in range(0, len(runs), ARRAY_SIZE):
            indices = range(start, min(start + ARRAY_SIZE, len(runs)))
            parcels = [parcel(runs[index], sources) for index in indices]
            try:
                jobs = executor.map_array(_job, parcels, [paths[index] for index in indices])
            except FailedJobError as error:
                raise OSError(f"Slurm refused the jobs: {error}") from None
            waiting = dict(zip(indices, jobs, strict=True))
            while waiting:
                time.sleep(POLL_SECONDS)
                for index in [index for index, job in waiting.items() if job.done()]:
                    if packed := _collect(waiting.pop(index)):
                        yield index, packed
    finally:
        for job in waiting.values():
            job.cancel(check=False)


def _collect(job: Any) -> bytes | None:
    """What a job that has ended returned, if anything. Only its logs are left."""
    from submitit.core.utils import FailedJobError

    try:
        return job.result() if job.paths.result_pickle.exists() else None
    except FailedJobError:
        return None
    finally:
        job.paths.result_pickle.unlink(missing_ok=True)
        job.paths.submitted_pickle.unlink(missing_ok=True)


def _job(sent: Parcel, path: Path) -> bytes:
    # submitit's handlers would raise inside the workload, and make a timeout a failed run.
    signal.signal(signal.SIGUSR2, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    packed = work(sent)
    with atomic_write(path) as file:  # The run is kept even if the command has been killed.
        file.write(packed)
    return packed
