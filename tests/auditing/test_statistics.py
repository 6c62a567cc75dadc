import ast
import itertools
from pathlib import Path

import numpy as np
import pytest
from scipy import stats

import pertools as pt
from pertools.auditing import statistics
from pertools.auditing.oracle import Oracle


@pytest.mark.parametrize("hits", [0, 3, 20, 41, 100])
def test_binomial_tails_are_scipys(hits):
    smaller = min(stats.binom.cdf(hits, 100, 0.2), stats.binom.sf(hits - 1, 100, 0.2))
    assert statistics.binomial(hits, 100, 0.2) == pytest.approx(min(2 * smaller, 1), rel=1e-3)


@pytest.mark.parametrize("scale", [0.001, 1, 30, 1000])
def test_no_pooled_cell_is_sparse(scale):
    expected = scale * np.random.default_rng(0).lognormal(0, 2, 500)
    cells = np.bincount(statistics.pool(expected), expected)
    assert len(cells) == 1 or cells.min() >= statistics.POOLED_CELL
    assert len(cells) >= np.minimum(expected, 30).sum() // 90


def test_the_pooled_fit_has_uniform_p_values():
    rng = np.random.default_rng(0)
    chances = rng.dirichlet(np.full(400, 0.3))
    samples = rng.multinomial(5000, chances, 1000)
    values = [statistics.goodness_of_fit(counts, 5000 * chances) for counts in samples]
    assert stats.kstest(values, "uniform").pvalue > 0.001


def distinct_draws(masses, zeros):
    scheme = pt.Proportional(alpha=1, eps=0, beta=1, normalize="none", draw="without_replacement")
    oracle = Oracle(scheme, len(masses) + zeros)
    oracle.add(oracle.capacity)
    oracle.update(np.arange(oracle.capacity), np.append(masses, np.zeros(zeros)))
    return oracle.distribution()


@pytest.mark.parametrize("zeros", [0, 50])
@pytest.mark.parametrize("large", [1, 100, 1e9])
def test_the_weights_of_simulated_batches_are_unbiased(zeros, large):
    distribution = distinct_draws(np.repeat([large, 1], [5, 95]), zeros)
    slots, times = distribution.simulate(np.random.default_rng(0), 600, 32)
    weights = distribution.weights(slots, np.ones(600), times) * (100 + zeros)
    for group, size in ((slots < 5, 5), (slots >= 5, 95)):
        counted = (weights * group).mean(axis=1)
        assert counted.mean() == pytest.approx(size, abs=4 * stats.sem(counted) + 1e-9)


@pytest.mark.parametrize("zeros", [0, 50])
def test_simulated_pairs_have_the_exact_distribution(zeros):
    masses = np.array([0.8, 0.1, 0.06, 0.04])
    batches = np.sort(distinct_draws(masses, zeros).simulate(np.random.default_rng(0), 3000, 2)[0])
    pairs = list(itertools.combinations(range(4), 2))
    seen = [(batches == pair).all(axis=1).sum() for pair in pairs]
    due = [masses[i] * masses[j] * (1 / (1 - masses[i]) + 1 / (1 - masses[j])) for i, j in pairs]
    assert stats.chisquare(seen, 3000 * np.array(due)).pvalue > 0.001


def test_the_audit_imports_nothing_that_it_judges():
    allowed = ("pertools.auditing", "pertools.support", "pertools.schemes")
    allowed += ("pertools.native.cpython",)  # The watchdog stops a hung subject through it.
    allowed += ("pertools.plots",)  # for the report's figure
    for path in Path(statistics.__file__).parent.glob("*.py"):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("pertools"):
                assert node.module.startswith(allowed) or path.name == "subjects.py", path
