from pathlib import Path

import pytest

from pertools import record

pytest.importorskip("torch", reason="needs the torch extra")
pytest.importorskip("gymnasium", reason="needs the gym extra")
from experiments.examples import dqn_one_file


def test_it_records_at_environment_steps(tmp_path):
    options = ["--total-timesteps=140", "--learning-starts=100", f"--folder={tmp_path}"]
    dqn_one_file.train(dqn_one_file.parser.parse_args(options))
    batches = record.load(tmp_path)["batches"]
    assert batches.global_step.tolist() == list(range(104, 141, 4))
    assert batches.weight_min.iloc[-1] < 1


def test_the_manual_shows_the_marked_lines():
    source = Path(dqn_one_file.__file__)
    manual = (source.parents[2] / "docs/tutorial.md").read_text(encoding="utf-8")
    lines = source.read_text(encoding="utf-8").splitlines()
    marked = [line.partition("#")[0].strip() for line in lines if line.endswith("# pertools")]
    assert "\n".join(marked) in manual
    assert len(marked) == 7
