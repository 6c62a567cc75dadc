"""The suite's seven tasks. Each asks one question of a replay scheme."""

import numpy as np

from pertools.study.workloads import cliffwalk
from pertools.study.workloads.suite.base import EVALUATIONS, Problem, SuiteTask
from pertools.study.workloads.suite.learner import Floats, Learner

DIMENSIONS = 8
HALF = DIMENSIONS // 2


def _directions(rng: np.random.Generator, count: int, dimensions: int = DIMENSIONS) -> Floats:
    """Inputs of length 1, so that one range of step sizes serves every task."""
    inputs = rng.normal(size=(count, dimensions))
    return inputs / np.linalg.norm(inputs, axis=1, keepdims=True)


def _regression(
    inputs: Floats,
    targets: Floats,
    truth: Floats,
    *,
    noise: Floats | float = 0.0,
    probes: Floats | None = None,
) -> Problem:
    """`truth` is the right weights, and `noise` the standard deviation in each target."""
    count = len(inputs)
    items = {
        "pair": np.arange(count),
        "reward": targets,
        "discount": np.zeros(count),
        "next_state": np.zeros(count, np.int64),
        "noise": np.full(count, noise),
    }
    probes = np.eye(DIMENSIONS) if probes is None else probes
    return Problem(Learner(np.zeros((1, DIMENSIONS)), inputs), items, probes, probes @ truth)


def _weights(rng: np.random.Generator) -> Floats:
    """Such that targets have a variance of 1."""
    return rng.choice([-1.0, 1.0], DIMENSIONS)


class Propagation(SuiteTask):
    """Tabular Q-learning on Blind Cliffwalk."""

    kind = "propagation"
    question = "Does it carry a rare reward backward?"
    states = 10
    stored = 2 ** (states + 1) - 2

    def problem(self, rng: np.random.Generator) -> Problem:
        inputs = np.eye(2 * self.states)
        learner = Learner(rng.normal(0, 0.1, (1, len(inputs))), inputs, actions=2)
        items = cliffwalk.transitions(self.states, rng) | {"noise": np.zeros(self.stored)}
        return Problem(learner, items, inputs, np.array(cliffwalk.true_values(self.states)))


class RareItems(SuiteTask):
    """Only 2% of the items say anything of half the weights."""

    kind = "rare_items"
    question = "Does it find rare but informative items?"

    def problem(self, rng: np.random.Generator) -> Problem:
        rare = rng.permutation(self.total) < 0.02 * self.total
        inputs = np.zeros((self.total, DIMENSIONS))
        inputs[~rare, :HALF] = _directions(rng, self.total - rare.sum(), HALF)
        inputs[rare, HALF:] = _directions(rng, rare.sum(), HALF)
        truth = _weights(rng)
        return _regression(inputs, inputs @ truth, truth)


class _ScoredLate(SuiteTask):
    """For a question about where learning ends up, and not about its speed."""

    def score(self, curve: Floats) -> float:
        return float(curve[EVALUATIONS // 2 :].mean())


class UnlearnableNoise(_ScoredLate):
    """A tenth of the targets have normal noise, and the rest none."""

    kind = "unlearnable_noise"
    question = "Does it chase noise?"

    def problem(self, rng: np.random.Generator) -> Problem:
        inputs = _directions(rng, self.total)
        truth = _weights(rng)
        noise = np.where(rng.permutation(self.total) < 0.1 * self.total, 3.0, 0.0)
        targets = inputs @ truth + noise * rng.normal(size=self.total)
        return _regression(inputs, targets, truth, noise=noise)


class SkewedNoise(_ScoredLate):
    """All noise has mean 0, but the large errors are on one side."""

    kind = "skewed_noise"
    question = "Does it bias the answer?"

    def problem(self, rng: np.random.Generator) -> Problem:
        # The constant input is what a bias can move.
        constant = np.ones((self.total, 1))
        varying = _directions(rng, self.total, DIMENSIONS - 1) * np.sqrt(DIMENSIONS - 1)
        inputs = np.hstack([constant, varying]) / np.sqrt(DIMENSIONS)
        truth = _weights(rng)
        targets = inputs @ truth + rng.standard_exponential(self.total) - 1
        return _regression(inputs, targets, truth, noise=1.0)


class ChangingTarget(_ScoredLate):
    """Half-way, new items begin to follow other weights."""

    kind = "changing_target"
    question = "Does it let go of old data?"
    arrivals = 4

    def problem(self, rng: np.random.Generator) -> Problem:
        inputs = _directions(rng, self.total)
        truth = _weights(rng)
        former = truth * rng.permutation(np.repeat([-1, 1], HALF))
        is_old = np.arange(self.total) < self.stored + self.arrivals * (self.updates // 2)
        return _regression(inputs, np.where(is_old, inputs @ former, inputs @ truth), truth)


class Forgetting(_ScoredLate):
    """New inputs resemble the old, and crowd them out."""

    kind = "forgetting"
    question = "Does it keep what is old and still true?"
    # So many that a first-in, first-out buffer has no old item left when scoring begins.
    arrivals = 20
    # The sine of the angle between the old inputs' subspace and the new ones'.
    tilt = 0.3

    def problem(self, rng: np.random.Generator) -> Problem:
        old, aside = np.split(np.eye(DIMENSIONS), 2)
        new = np.sqrt(1 - self.tilt**2) * old + self.tilt * aside
        directions = _directions(rng, self.total, HALF)
        is_old = np.arange(self.total) < self.stored + self.arrivals * (self.updates // 4)
        inputs = np.where(is_old[:, None], directions @ old, directions @ new)
        truth = _weights(rng) / np.repeat([1, self.tilt], HALF)
        return _regression(inputs, inputs @ truth, truth, probes=np.vstack([old, new]))


class Stability(SuiteTask):
    """A small network does Q-learning on a random walk along a corridor."""

    kind = "stability"
    question = "Does it stay stable?"
    states = 8
    discount = 0.9
    units = 16

    def problem(self, rng: np.random.Generator) -> Problem:
        state, action = np.divmod(np.arange(2 * self.states), 2)
        position = np.linspace(-1, 1, self.states)[state]
        inputs = np.column_stack([position, 2 * action - 1, np.ones(len(state))]) / np.sqrt(3)
        # Action 1 goes right, and pays 1 for leaving the last state.
        leads_to = np.maximum(state + 2 * action - 1, 0)
        truth = self.discount ** (self.states - leads_to)

        pairs = rng.integers(2, size=self.total)
        here = 0
        for step in range(self.total):
            pairs[step] += 2 * here
            here = leads_to[pairs[step]] % self.states
        leaves = leads_to[pairs] == self.states
        items = {
            "pair": pairs,
            "reward": leaves.astype(np.float64),
            "discount": np.where(leaves, 0.0, self.discount),
            "next_state": leads_to[pairs] % self.states,
            "noise": np.zeros(self.total),
        }
        weights = rng.normal(size=(self.units, inputs.shape[1] + 1))
        weights[:, -1] = 0  # Every seed starts from Q = 0.
        return Problem(Learner(weights, inputs, actions=2), items, inputs, truth)

    def score(self, curve: Floats) -> float:
        """The worst of the last half, so that a spike of error counts in full."""
        return float(curve[EVALUATIONS // 2 :].min())


TASKS = (
    Propagation, RareItems, UnlearnableNoise, SkewedNoise, ChangingTarget, Forgetting, Stability,
)  # fmt: skip
