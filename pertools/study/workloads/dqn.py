"""DQN on a Gymnasium or MinAtar environment with discrete actions."""

import itertools
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any

import numpy as np

from pertools.schemes import LearnerLoss, Scheme
from pertools.study.settings import BufferSettings, Labels, count, several, table, text
from pertools.study.trial import Trial
from pertools.study.workloads.base import Workload, check_enough, enough_items
from pertools.study.workloads.environments import agent_sizes, check_agent, make_env, require
from pertools.support.checks import one_of, real_number, true_or_false, whole_number
from pertools.support.frozen import setting, store

CURVE_POINTS = 50


@dataclass(frozen=True, kw_only=True)
class DQN(Workload):
    """DQN with a Huber loss, by default double and with Adam, scored by its last training episodes.

    It needs the `agents` extra. An observation with three axes is an image, and first passes one
    3 × 3 convolution of 16 filters, or three strided ones if it is 36 pixels a side or more.
    Others are flattened. The buffer holds `steps` items, or 100,000 if that is fewer. A run also
    reports `episodes`, and the mean of its learning curve as `mean_return`.

    >>> DQN("MinAtar/Breakout-v1", steps=100_000, hidden=[128]).hidden
    (128,)

    Args:
        env: The id of a Gymnasium or MinAtar environment with discrete actions, or
            "module:Id-v0" for a module that registers it. Default: "CartPole-v1".
        env_options: Keywords for `gymnasium.make`. Default: none.
        steps: Environment steps in all. Default: 40,000.
        batch_size: Items in a batch. Default: 64.
        step_size: The optimizer's step size. Default: 0.001.
        discount: γ, from 0 to 1. Default: 0.99.
        hidden: The widths of the dense layers. Default: (64, 64).
        learning_starts: Steps with random actions before the first batch. Default: 1,000.
        train_every: Steps between batches. Default: 2.
        target_every: Steps between copies to the target network. Default: 250.
        explore_share: The share of `steps` over which ε falls from 1. Default: 0.2.
        final_epsilon: Where ε stays after that. Default: 0.05.
        score_share: The score is the mean return of the episodes that end in this last share of
            `steps`. Default: 0.25.
        double: The online network chooses the next action. If False, the target network does.
            Default: True.
        optimizer: "adam" or "centered_rmsprop". Default: "adam".
        optimizer_decay: The decay of the squared gradient's average, between 0 and 1. Default:
            0.999 for Adam, 0.95 for RMSprop.
        optimizer_eps: Added to the root of that average. Default: 1e-8.
        explore_from: The step at which ε begins to fall. Default: 0.
        priority: What the buffer is given for an item: its TD "error", or its Huber "loss".
            `ReLo` gets its reducible loss either way. Default: "error".
        smoothing: If above 0, the learning curve is a moving average of returns, which starts at
            0 and keeps this share of itself at each episode, and the score is the mean of that
            curve over `score_share`. Default: 0.
    """

    env: str = field(default="CartPole-v1", kw_only=False)
    env_options: dict[str, Any] = field(default_factory=dict)
    steps: int = setting(40_000, count)
    batch_size: int = setting(64, count)
    step_size: float = setting(1e-3, real_number, above=True)
    discount: float = setting(0.99, real_number, high=1)
    hidden: tuple[int, ...] = setting((64, 64), several, count)
    learning_starts: int = setting(1000, whole_number)
    train_every: int = setting(2, count)
    target_every: int = setting(250, count)
    explore_share: float = setting(0.2, real_number, high=1)
    final_epsilon: float = setting(0.05, real_number, high=1)
    score_share: float = setting(0.25, real_number, high=1, above=True)
    double: bool = setting(True, true_or_false)
    optimizer: str = setting("adam", one_of, ("adam", "centered_rmsprop"))
    optimizer_decay: float | None = setting(None, real_number, above=True)
    optimizer_eps: float = setting(1e-8, real_number, above=True)
    explore_from: int = setting(0, whole_number)
    priority: str = setting("error", one_of, ("error", "loss"))
    smoothing: float = setting(0.0, real_number)

    kind = "dqn"
    fresh_every = 1000
    labels = Labels(
        score_label="return, end of training",
        curve_label="episode return",
        step_label="environment steps",
    )
    packages = ("torch", "gymnasium", "minatar")

    def __post_init__(self) -> None:
        super().__post_init__()
        store(self, env=text("env", self.env), env_options=table("env_options", self.env_options))
        for name in ("optimizer_decay", "smoothing"):
            if (getattr(self, name) or 0) >= 1:
                raise ValueError(f"{name} must be below 1, not {getattr(self, name)}")

    def default_capacity(self) -> int:
        return min(self.steps, 100_000)

    def check(self, scheme: Scheme, buffer: BufferSettings) -> None:
        require("torch", "agents")
        check_agent("DQN", self.settings())
        check_enough(scheme, buffer, items=self.steps, batch_size=self.batch_size)

    def sizes(self, buffer: BufferSettings) -> dict[str, int]:
        return agent_sizes(self.settings(), buffer, networks=1)

    def run(self, trial: Trial) -> dict[str, Any]:
        from pertools.study.workloads.dqn_agent import DQNAgent

        with self._make_env() as env:
            seed = int(trial.rng.integers(2**62))
            loss = LearnerLoss.of(trial.scheme)
            agent = DQNAgent(env.observation_space, env.action_space.n, self.settings(), loss, seed)
            # Importing PyTorch is no part of the run.
            trial.clock.start = perf_counter()
            episodes = self._train(trial, env, agent)
        return self._summary(trial, episodes)

    def _train(self, trial: Trial, env: Any, agent: Any) -> list[tuple[int, float]]:
        """Returns each episode's last step and return."""
        every = max(self.steps // self.train_every // 10, 1)
        buffer = trial.buffer(true_errors=agent.errors, every=every)
        starts = max(self.learning_starts, enough_items(trial, self.batch_size))
        rng = trial.rng
        actions = int(env.action_space.n)
        first_action = int(env.action_space.start)
        fall = (1 - self.final_epsilon) / max(self.explore_share * self.steps, 1)
        episodes = []
        earned = 0.0
        # Copied, since an environment may write its next observation into the same array.
        obs = np.array(env.reset(seed=int(rng.integers(2**31)))[0])

        for step in range(1, self.steps + 1):
            epsilon = max(1 - fall * (step - self.explore_from), self.final_epsilon)
            explore = step < starts or rng.random() < epsilon
            action = int(rng.integers(actions)) if explore else agent.act(obs)
            next_obs, reward, terminated, truncated, _ = env.step(first_action + action)
            buffer.add(
                {
                    "obs": obs,
                    "action": action,
                    "reward": np.float32(reward),
                    "next_obs": next_obs,
                    "terminated": bool(terminated),
                    "truncated": bool(truncated),
                }
            )
            earned += float(reward)
            if terminated or truncated:
                episodes.append((step, earned))
                earned = 0.0
                next_obs = env.reset()[0]
            obs = np.array(next_obs)
            if step >= starts and step % self.train_every == 0:
                batch = buffer.sample(self.batch_size)
                buffer.update(batch.ids, agent.learn(batch.data, batch.weights))
            if step % self.target_every == 0:
                agent.sync_target()
        return episodes or [(self.steps, earned)]

    def _summary(self, trial: Trial, episodes: list[tuple[int, float]]) -> dict[str, Any]:
        ends, returns = np.array(episodes).T

        def mean_return(after: float, until: float) -> float:
            """Of the episodes that ended then; failing that, the last one before."""
            first, last = np.searchsorted(ends, [after, until], side="right")
            return float(returns[min(first, last - 1) : last].mean())

        edges = np.unique(np.linspace(0, self.steps, CURVE_POINTS + 1).round())
        spans = [(after, until) for after, until in itertools.pairwise(edges) if until >= ends[0]]
        scored_from = self.steps * (1 - self.score_share)
        if self.smoothing:
            from scipy.signal import lfilter

            average = lfilter([1 - self.smoothing], [1, -self.smoothing], returns)
            curve = {until: average[ends.searchsorted(until, "right") - 1] for _, until in spans}
            score = np.mean([value for step, value in curve.items() if step > scored_from])
        else:
            curve = {until: mean_return(after, until) for after, until in spans}
            score = mean_return(scored_from, self.steps)
        for step, value in curve.items():
            trial.log(step, value)
        return {"score": score, "mean_return": np.mean([*curve.values()]), "episodes": len(ends)}

    def _make_env(self) -> Any:
        """The environment, with observations that are one array: a vector, or an image."""
        import gymnasium as gym

        env = make_env(self.env, self.env_options)
        space = env.observation_space
        if isinstance(space, gym.spaces.Box) and len(space.shape) in (1, 3):
            return env
        return gym.wrappers.FlattenObservation(env)
