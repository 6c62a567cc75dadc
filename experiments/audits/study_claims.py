"""How often a study's findings claim a difference that is not there, and find one that is.

python -m experiments.audits.study_claims

Each study has five arms and goes through `study.run`. A run's score is normal, with randomness of
its own. In a tuned study the tuned setting changes nothing, so its choice is pure luck.
"""

import tempfile
import zlib

import numpy as np

from pertools import study

STUDIES = 200


def train(trial: study.Trial, number: int, arm: int = 0, shift: float = 0, rate: int = 0) -> float:
    key = zlib.crc32(f"{number} {arm} {rate} {trial.seed}".encode())
    return np.random.default_rng(key).normal() + shift * (arm == 1)


def claims(number: int, seeds: int, *, tuned: bool, shift: float) -> list[str]:
    """The findings that call an arm better or worse."""
    arms = [study.Arm(f"arm {arm}", "Uniform", arm=arm) for arm in range(5)]
    tune = {"seeds": 2, "rate": [0, 1, 2]} if tuned else None
    workload = study.Custom(train, number=number, shift=shift)
    with tempfile.TemporaryDirectory() as folder:
        defined = study.Study(workload, arms, seeds=seeds, tune=tune)
        found = study.run(defined, folder, report=False, progress=False).findings()
    return [sentence for sentence in found if " than arm 0 " in sentence]


def main() -> None:
    for case, (seeds, tuned) in enumerate([(5, False), (5, True), (10, False), (10, True)]):
        numbers = range(case * STUDIES, (case + 1) * STUDIES)
        wrong = sum(bool(claims(number, seeds, tuned=tuned, shift=0)) for number in numbers)
        print(f"{seeds} seeds, tuned {tuned}: {wrong} of {STUDIES} claim a difference", flush=True)
    studies = (claims(number, 20, tuned=False, shift=1.5) for number in range(STUDIES))
    found = sum(any(claim.startswith("arm 1 is better") for claim in made) for made in studies)
    print(f"20 seeds, a shift of 1.5 standard deviations: {found} of {STUDIES} find it")


if __name__ == "__main__":
    main()
