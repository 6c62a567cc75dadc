"""`SumTree` and `Sampler` passed to a user's compiled function."""

import gc
import os
import shutil
import subprocess
import sys
import weakref
from pathlib import Path

import numba
import numpy as np
import pytest

import pertools as pt


@numba.njit
def use_tree(tree, indices, values, prefix_sums):
    tree.set(indices[1:], values[1:])
    tree.set(indices[0], values[0])
    found, first = tree.find(prefix_sums), tree.find(prefix_sums[0, 0])
    return found, first, tree.get(found), tree.get(first), tree.total, tree.min, tree.max


def test_the_tree_equals_a_running_sum():
    rng, tree = np.random.default_rng(0), pt.SumTree(700)
    indices, values = rng.permutation(700)[:600].astype(np.int32), rng.integers(1, 50, 600) / 2
    leaves = np.zeros(700)
    leaves[indices] = values
    prefix_sums = rng.integers(4 * values.sum(), size=(20, 30)) / 4
    found = np.searchsorted(leaves.cumsum(), prefix_sums, "right")
    expected = found, found[0, 0], leaves[found], leaves[found[0, 0]], leaves.sum(), 0.5, 24.5
    np.testing.assert_equal(use_tree(tree, indices, values, prefix_sums), expected)
    assert tree.get(np.arange(700)).tolist() == leaves.tolist()


@pytest.mark.parametrize(
    ("indices", "values", "prefix_sum", "message"),
    [
        ([0, 8], [1, 1], 0, "outside the tree"),
        ([0, -1], [1, 1], 0, "outside the tree"),
        ([0, 1], [1, np.nan], 0, "finite"),
        ([0, 1], [1, -1], 0, "from 0"),
        ([0, 1], [1, 1, 1], 0, "one number for each"),
        ([8], [1], 0, "outside the tree"),
        ([0], [0], 0, "empty tree"),
    ],
)
def test_bad_input_to_the_tree_changes_nothing(indices, values, prefix_sum, message):
    tree = pt.SumTree(8)
    with pytest.raises(ValueError, match=message):
        use_tree(tree, np.int32(indices), np.float64(values), np.full((1, 1), float(prefix_sum)))
    assert tree.total == 0


def learn(sampler, errors, n, beta):
    drawn = []
    for step in range(len(errors)):
        sampler.add()
        placed = sampler.add(errors[step, 0])
        draw = sampler.sample(n) if step % 2 else sampler.sample(n, beta=beta)
        sampler.update(draw.ids, errors[step, :n])
        drawn.append((placed, len(sampler), draw))
    return drawn


compiled_learn = numba.njit(learn)
SCHEMES = [
    pt.Uniform(fade=pt.Fade(0.05, "sample")),
    pt.Proportional(beta=pt.Linear(0.4, 1, 30, jumps=7), clip=1, initial="mean"),
    pt.Proportional(fade=pt.Fade(3), initial=pt.ShareOfTotal(4, 9), normalize="buffer"),
    pt.RankBased(beta=pt.Linear(0.4, 1, 30), draw="without_replacement"),
    pt.DequePriority(),
    pt.DictPriority(),
]


@pytest.mark.parametrize("scheme", SCHEMES, ids=lambda scheme: type(scheme).__name__)
def test_a_compiled_loop_draws_what_python_draws(scheme):
    errors = np.random.default_rng(0).normal(size=(60, 2)).astype(np.float32)
    compiled, python = (pt.Sampler(20, scheme, seed=0) for _ in range(2))
    np.testing.assert_equal(compiled_learn(compiled, errors, 2, 0.7), learn(python, errors, 2, 0.7))
    np.testing.assert_equal(compiled.state(), python.state())


@pytest.mark.parametrize(
    ("errors", "n", "beta", "message"),
    [
        ([np.nan, 1], 2, 0.5, "finite"),
        ([1, np.inf], 2, 0.5, "finite"),
        ([1, 1], 3, 0.5, "one number for each"),
        ([1, 1], 0, 0.5, "batch size"),
        ([1, 1], 2, -1.0, "beta"),
    ],
)
def test_bad_input_to_the_sampler_is_a_value_error(errors, n, beta, message):
    with pytest.raises(ValueError, match=message):
        compiled_learn(pt.Sampler(8), np.float32([errors]), n, beta)


def test_too_few_items_unknown_ids_and_full_pins_are_value_errors():
    errors, pinned = np.ones((1, 2), np.float32), pt.Sampler(1)
    pinned.add(pinned=True)
    update = numba.njit(lambda sampler, item: sampler.update([item], [1.0]))
    for call, message in [
        (lambda: compiled_learn(pt.Sampler(8, min_size=5), errors, 2, 0.5), "too few"),
        (lambda: compiled_learn(pinned, errors, 2, 0.5), "pinned"),
        (lambda: compiled_learn(pt.ReplayBuffer(8).sampler, errors, 2, 0.5), "belongs to a buffer"),
        (lambda: update(pinned, 7), "never issued"),
        (lambda: update(pinned, 0.5), "expected integers"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"scheme": pt.LAP()}, "LAP has methods of its own"),
        ({"scheme": pt.CER()}, "CER has methods of its own"),
        ({"scheme": pt.Proportional(alpha=pt.Linear(0, 1, 9))}, "alpha"),
        ({"recorder": pt.Recorder()}, "recorder"),
    ],
)
def test_a_sampler_that_needs_python_is_refused_with_the_reason(settings, reason):
    sampler = pt.Sampler(8, **settings)
    with pytest.raises(ValueError, match=reason):
        compiled_learn(sampler, np.ones((1, 2), np.float32), 2, 0.5)
    assert len(sampler) == 0


def test_an_object_comes_back_as_itself_and_is_freed():
    tree = pt.SumTree(4)
    assert numba.njit(lambda tree: tree)(tree) is tree
    reference = weakref.ref(tree)
    del tree
    gc.collect()
    assert reference() is None


def test_a_cached_function_is_compiled_again_after_an_upgrade(tmp_path):
    ignored = shutil.ignore_patterns("__pycache__")
    shutil.copytree(Path(pt.__file__).parent, tmp_path / "pertools", ignore=ignored)
    (tmp_path / "user.py").write_text(
        "import numba, pertools as pt\n"
        "@numba.njit(cache=True)\n"
        "def total(tree):\n"
        "    tree.set(0, 3.0)\n"
        "    return tree.total\n"
        "print(total(pt.SumTree(2)), sum(total.stats.cache_hits.values()))\n"
    )

    def run():
        environment = {k: v for k, v in os.environ.items() if not k.startswith("NUMBA")}
        return subprocess.check_output(
            [sys.executable, tmp_path / "user.py"], env=environment
        ).split()

    assert [run(), run()] == [[b"3.0", b"0"], [b"3.0", b"1"]]
    kernel = tmp_path / "pertools/kernels/trees.py"
    kernel.write_text(kernel.read_text().replace("= node_sum(root, 0)", "= 2 * node_sum(root, 0)"))
    assert run() == [b"6.0", b"0"]


def test_a_compiled_loop_that_takes_every_mass_to_zero_then_draws_evenly():
    @numba.njit
    def draw_after_zeros(sampler):
        sampler.update(np.arange(4), np.zeros(4))
        return sampler.sample(4)[1]

    sampler = pt.Sampler(4, pt.Proportional(eps=0), seed=0)
    sampler.extend(4)
    assert sorted(draw_after_zeros(sampler)) == [0, 1, 2, 3]
