"""A Stable-Baselines3 algorithm on a Gymnasium environment."""

import copy
import inspect
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import cache
from time import perf_counter
from typing import Any

import numpy as np

from pertools.sampling import Episodes
from pertools.schemes import Scheme, Uniform
from pertools.study.settings import BufferSettings, Labels, check_keys, count, several, table, text
from pertools.study.trial import Trial
from pertools.study.workloads.base import Workload, check_enough, seeded_globals
from pertools.study.workloads.environments import agent_sizes, check_agent, make_env, require
from pertools.support.checks import one_of, real_number, true_or_false, whole_number
from pertools.support.frozen import store

ALGORITHMS = ("SAC", "TD3", "DDPG", "DQN")
# Keywords of the algorithms that the study decides, and what to write in their place.
TAKEN = {
    "seed": "the study's seeds",
    "buffer_size": "the [buffer]'s capacity",
    "replay_buffer_class": "hindsight = true",
    "optimize_memory_usage": "a smaller capacity",
    "tensorboard_log": "the study's tables",
}
MOST_EVALUATED_AT_ONCE = 10


@dataclass(frozen=True, init=False)
class SB3(Workload):
    """A Stable-Baselines3 algorithm, scored by evaluation episodes on environments of their own.

    It needs the `sb3` extra. An evaluation plays the deterministic policy, from the same starting
    states each time. The last one, after training, is the score, and the mean of all is reported
    as `mean_return`; so is `success`, if the environment gives `is_success`. The buffer holds
    `steps` items, or a million if that is fewer.

    Args:
        algorithm: "SAC", "TD3", "DDPG" or "DQN". Default: "SAC".
        env: The id of a Gymnasium environment, or "module:Id-v0" for a module that registers it.
            Default: "Pendulum-v1".
        env_options: Keywords for `gymnasium.make`, such as `max_episode_steps` for episodes that
            might never end. Default: none.
        steps: Environment steps in all. Default: 10,000.
        n_envs: Environments that train side by side. Default: 1.
        hidden: The widths of the dense layers. Default: the algorithm's own.
        evaluations: The evenly spaced points of the learning curve. Default: 10.
        eval_episodes: Episodes in each evaluation. Default: 10.
        hindsight: Relabel goals, as with `HerReplayBuffer`; `replay_buffer_kwargs` may say how.
            Default: False.
        **hyperparameters: The algorithm's own keywords, such as `learning_rate`, `gamma`,
            `n_steps` or `weight_actor`, each of which a grid can vary. `action_noise` is the
            standard deviation of Gaussian noise. By default `policy` suits the observations, and
            `device` is "cpu".
    """

    algorithm: str
    env: str
    env_options: dict[str, Any]
    steps: int
    n_envs: int
    hidden: tuple[int, ...] | None
    evaluations: int
    eval_episodes: int
    hindsight: bool
    hyperparameters: dict[str, Any]

    kind = "sb3"
    fresh_every = 1000
    labels = Labels(
        score_label="evaluation return, end of training",
        curve_label="evaluation return",
        step_label="environment steps",
    )
    packages = ("torch", "gymnasium", "stable_baselines3", "mujoco")

    def __init__(
        self,
        algorithm: str = "SAC",
        env: str = "Pendulum-v1",
        *,
        env_options: dict[str, Any] | None = None,
        steps: int = 10_000,
        n_envs: int = 1,
        hidden: Any = None,
        evaluations: int = 10,
        eval_episodes: int = 10,
        hindsight: bool = False,
        **hyperparameters: Any,
    ) -> None:
        store(
            self,
            algorithm=one_of("algorithm", text("algorithm", algorithm).upper(), ALGORITHMS),
            env=text("env", env),
            env_options=table("env_options", env_options or {}),
            steps=count("steps", steps),
            n_envs=whole_number("n_envs", n_envs, 1, 1024),
            hidden=None if hidden is None else several("hidden", hidden, count),
            evaluations=whole_number("evaluations", evaluations, 1, 2000),
            eval_episodes=whole_number("eval_episodes", eval_episodes, 1, 10**6),
            hindsight=true_or_false("hindsight", hindsight),
        )
        for name in TAKEN.keys() & hyperparameters:
            raise ValueError(f"the sb3 workload sets {name} itself: use {TAKEN[name]}")
        defaults = _defaults(self.algorithm)
        known = [*vars(self), *defaults]
        check_keys(f"the sb3 workload with {self.algorithm}", hyperparameters, known)
        checked = {name: _like(name, v, defaults[name]) for name, v in hyperparameters.items()}
        store(self, hyperparameters=checked)

    def settings(self) -> dict[str, Any]:
        return {**_defaults(self.algorithm), **self._given()}

    def settings_known(self) -> list[str]:
        # An arm may choose another algorithm, and set a keyword that only that one has.
        every = (name for algorithm in ALGORITHMS for name in _defaults(algorithm))
        return list(dict.fromkeys([*self._given(), *every]))

    def changed(self, settings: dict[str, Any]) -> "SB3":
        return SB3(**self._given() | settings)

    def default_capacity(self) -> int:
        return min(self.steps, 1_000_000)

    def check(self, scheme: Scheme, buffer: BufferSettings) -> None:
        settings = self.settings()
        check_agent(self.algorithm, settings)
        if self.hidden is not None and "net_arch" in (settings["policy_kwargs"] or {}):
            raise ValueError("hidden and the net_arch in policy_kwargs are one setting: give one")
        if settings["laber"] and not isinstance(scheme, Uniform):
            raise ValueError('laber draws its large batch uniformly: use scheme = "Uniform"')
        check_enough(scheme, buffer, items=self.steps, batch_size=settings["batch_size"])
        # The algorithm's own refusals, from a model that any machine can build.
        small = {"hidden": self.hidden and [1], "n_envs": 1, "device": "cpu"}
        with self.changed(small)._model(seed=0):
            pass

    def sizes(self, buffer: BufferSettings) -> dict[str, int]:
        return agent_sizes(self.settings(), buffer, networks=3)

    def run(self, trial: Trial) -> dict[str, Any]:
        seed = int(trial.rng.integers(2**30))
        at_once = min(self.eval_episodes, MOST_EVALUATED_AT_ONCE)
        with self._model(seed) as model, closing(self._envs(at_once)) as own_envs:
            self._give_buffer(model, trial)
            trial.clock.start = perf_counter()  # Importing PyTorch is no part of the run.
            due = {self.steps * k // self.evaluations for k in range(1, self.evaluations)}

            def evaluate() -> dict[str, float]:
                start = perf_counter()
                own_envs.seed(seed + 2**30)
                result = _evaluate(model, own_envs, self.eval_episodes)
                trial.log(model.num_timesteps, result["score"])
                trial.clock.watching += perf_counter() - start
                return result

            def on_step(*_: Any) -> bool:
                now = model.num_timesteps
                if now < self.steps and not due.isdisjoint(range(now - self.n_envs + 1, now + 1)):
                    evaluate()
                return True

            model.learn(self.steps, callback=on_step)
            return evaluate() | {"mean_return": np.mean([value for _, value in trial.curve])}

    def _given(self) -> dict[str, Any]:
        own = {name: value for name, value in vars(self).items() if name != "hyperparameters"}
        return own | self.hyperparameters

    @contextmanager
    def _model(self, seed: int) -> Iterator[Any]:
        from stable_baselines3.common.logger import Logger

        from pertools.integrations import sb3

        kind = getattr(sb3, f"Prioritized{self.algorithm}")
        with seeded_globals(seed), closing(self._envs(self.n_envs)) as envs:
            model = kind(env=envs, seed=seed, buffer_size=1, **self._keywords(envs))
            model.set_logger(Logger(None, []))  # The default one makes a folder for every run.
            yield model

    def _envs(self, n_envs: int) -> Any:
        from stable_baselines3.common.env_util import make_vec_env

        return make_vec_env(lambda: make_env(self.env, self.env_options), n_envs)

    def _keywords(self, envs: Any) -> dict[str, Any]:
        """The settings as the algorithm takes them."""
        from gymnasium.spaces import Dict
        from stable_baselines3 import HerReplayBuffer
        from stable_baselines3.common.noise import NormalActionNoise
        from stable_baselines3.common.preprocessing import is_image_space

        # A copy, since the algorithm writes into the tables that it is given.
        keywords = {"device": "cpu", **copy.deepcopy(self.hyperparameters)}
        space = envs.observation_space
        kind = (
            "MultiInput" if isinstance(space, Dict) else "Cnn" if is_image_space(space) else "Mlp"
        )
        keywords.setdefault("policy", f"{kind}Policy")
        if self.hidden is not None:
            keywords.setdefault("policy_kwargs", {})["net_arch"] = list(self.hidden)
        if "action_noise" in keywords:
            ones = np.ones(envs.action_space.shape)
            keywords["action_noise"] = NormalActionNoise(0 * ones, keywords["action_noise"] * ones)
        if self.hindsight:
            keywords["replay_buffer_class"] = HerReplayBuffer
        return keywords

    def _give_buffer(self, model: Any, trial: Trial) -> None:
        """Put the trial's buffer, which is timed and recorded, in the place of the model's."""
        a_rollout = model.train_freq.frequency * self.n_envs
        updates = self.steps // a_rollout * model.gradient_steps
        every = max((updates if updates > 0 else self.steps) // 10, 1)
        model.scheme = trial.scheme
        episodes = Episodes() if self.hindsight else None
        buffer = trial.buffer(true_errors=model.td_errors, every=every, episodes=episodes)
        model.replay_buffer.attach(buffer)


def _evaluate(model: Any, envs: Any, episodes: int) -> dict[str, float]:
    from stable_baselines3.common.evaluation import evaluate_policy

    successes = []

    def note(step: dict[str, Any], _: Any) -> None:
        if step["done"] and "is_success" in step["info"]:
            successes.append(step["info"]["is_success"])

    returns, _ = evaluate_policy(model, envs, episodes, callback=note, return_episode_rewards=True)
    result = {"score": float(np.mean(returns))}
    return result | {"success": float(np.mean(successes))} if successes else result


@cache
def _defaults(algorithm: str) -> dict[str, Any]:
    """The keywords that a study may give the algorithm, and their defaults."""
    require("stable_baselines3", "sb3")
    import stable_baselines3

    parameters = inspect.signature(getattr(stable_baselines3, algorithm)).parameters.values()
    theirs = {p.name: p.default for p in parameters if p.default is not p.empty}
    for name in (*TAKEN, "_init_setup_model", "stats_window_size", "verbose"):
        theirs.pop(name, None)
    ours = {"laber": None} | ({} if algorithm == "DQN" else {"weight_actor": False})
    return theirs | ours | {"policy": None, "device": "cpu"}


def _like(name: str, value: Any, default: Any) -> Any:
    """`value`, checked against its default's type. The algorithms check little themselves."""
    if name == "train_freq" and isinstance(value, list | tuple):
        return tuple(value)
    if name.endswith("_kwargs"):
        return table(name, value)
    if isinstance(default, bool):
        return true_or_false(name, value)
    if isinstance(default, float) or name in ("action_noise", "max_grad_norm"):
        return real_number(name, value, high=1 if name in ("gamma", "tau") else np.inf)
    if isinstance(default, int) or name == "laber":
        lowest = {"gradient_steps": -1, "sde_sample_freq": -1, "learning_starts": 0}.get(name, 1)
        return whole_number(name, value, lowest)
    return value
