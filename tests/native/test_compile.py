"""The cache on disk, each case in a process of its own with a copy of the package."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import pertools

TOTAL = "import pertools as pt; t = pt.SumTree(3); t.set([0, 1], [1, 2]); print(t.total)"
HITS = (
    "; from pertools.kernels.sum_tree import set_leaves"
    "; print(sum(set_leaves.dispatcher.stats.cache_hits.values()))"
)


@pytest.fixture
def run(tmp_path):
    ignored = shutil.ignore_patterns("__pycache__")
    shutil.copytree(Path(pertools.__file__).parent, tmp_path / "pertools", ignore=ignored)

    def run(code, **settings):
        environment = {k: v for k, v in os.environ.items() if not k.startswith("NUMBA")} | settings
        options = {"cwd": tmp_path, "env": environment, "capture_output": True, "text": True}
        result = subprocess.run([sys.executable, "-c", code], **options)
        return result.stdout.split() if result.returncode == 0 else result.stderr

    return run


def test_the_cache_is_used_until_any_kernel_changes(run, tmp_path):
    assert run(TOTAL + HITS) == ["3.0", "0"]
    assert run(TOTAL + HITS) == ["3.0", "1"]
    callee = tmp_path / "pertools/kernels/trees.py"
    callee.write_text(callee.read_text().replace("= node_sum(root, 0)", "= 2 * node_sum(root, 0)"))
    assert run(TOTAL + HITS) == ["6.0", "0"]


def test_it_runs_with_no_writable_folder(run, tmp_path):
    # Files in the folders' places stop root too, whom permissions would not.
    (tmp_path / "pertools/kernels/__pycache__").touch()
    (tmp_path / "file").touch()
    nowhere = str(tmp_path / "file" / "home")
    assert run(TOTAL, HOME=nowhere, XDG_CACHE_HOME=nowhere) == ["3.0"]
    assert not list(tmp_path.rglob("*.nbi"))


def test_the_bounds_check_covers_spans_even_with_a_warm_cache(run):
    past_the_end = (
        "import numpy as np, pertools as pt; from pertools.kernels import sum_tree"
        "; t = pt.SumTree(3)"
        "; sum_tree.set_leaves.run(t._forest, np.array([8]), np.ones(1))"
    )
    assert run(TOTAL) == ["3.0"]
    assert "IndexError: outside a span" in run(past_the_end, NUMBA_BOUNDSCHECK="1")


def test_a_processor_without_wide_vectors_draws_the_same(run):
    draws = (
        "import numpy as np, pertools as pt; s = pt.Sampler(1000, seed=1)"
        "; s.extend(1000, np.arange(1000.0)); d = s.sample(50); print(*d.ids, *d.weights)"
    )
    sampler = pertools.Sampler(1000, seed=1)
    sampler.extend(1000, range(1000))
    draw = sampler.sample(50)
    portable = run(draws, NUMBA_CPU_NAME="generic", NUMBA_CPU_FEATURES="")
    assert [float(word) for word in portable] == pytest.approx([*draw.ids, *draw.weights])


def test_a_half_written_cache_file_is_compiled_again(run, tmp_path):
    assert run(TOTAL) == ["3.0"]
    for pattern, share in (("*.nbi", 0), ("*.nbc", 0.5)):
        for file in tmp_path.rglob(pattern):
            file.write_bytes(file.read_bytes()[: int(share * file.stat().st_size)])
        assert run(TOTAL + HITS) == ["3.0", "0"]
    assert run(TOTAL + HITS) == ["3.0", "1"]


def test_processors_that_share_a_folder_share_no_file(run, tmp_path):
    assert run(TOTAL) == ["3.0"]
    files = len(list(tmp_path.rglob("*.nbi")))
    assert run(TOTAL, NUMBA_CPU_NAME="generic", NUMBA_CPU_FEATURES="") == ["3.0"]
    assert len(list(tmp_path.rglob("*.nbi"))) == 2 * files
