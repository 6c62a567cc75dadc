"""Stable-Baselines3's DQN with prioritized replay."""

import warnings
from typing import Any

import numpy as np
from numpy.typing import NDArray

try:
    import torch
    from stable_baselines3 import DQN
    from stable_baselines3.common.save_util import load_from_pkl
    from stable_baselines3.common.utils import check_for_correct_spaces
except ImportError as error:
    raise ImportError(f"{__name__} needs the extra: pip install 'pertools[sb3]'") from error

from pertools.buffer import ReplayBuffer
from pertools.integrations.sb3_buffer import SB3Buffer
from pertools.laber import LaBER
from pertools.schemes import LearnerLoss, Proportional, Scheme, Uniform
from pertools.writers import NStep

__all__ = ["PrioritizedDQN"]


class PrioritizedDQN(DQN):
    """`stable_baselines3.DQN`, replaying as `scheme` says. It takes DQN's arguments, and:

    Args:
        scheme: Any scheme; by default `Proportional()`. Its schedules move once a gradient step.
        recorder: A `Recorder`, which watches the buffer.
        storage: As for `ReplayBuffer`, such as `Frames()`.
        laber: Draw with `LaBER` from this multiple of the batch size, under `Uniform()`.
    """

    replay_buffer: Any
    replay_buffer_class: Any
    n_steps: int

    def __init__(
        self,
        policy: Any,
        env: Any,
        *args: Any,
        scheme: Scheme | None = None,
        recorder: Any = None,
        storage: Any = None,
        laber: int | None = None,
        **kwargs: Any,
    ) -> None:
        default = Proportional() if laber is None else Uniform()
        self.scheme = default if scheme is None else scheme
        self.recorder, self.storage, self.laber = recorder, storage, laber
        super().__init__(policy, env, *args, **kwargs)

    @property
    def buffer(self) -> ReplayBuffer:
        """The pertools buffer that holds the transitions."""
        return self.replay_buffer.buffer

    def train(self, gradient_steps: int, batch_size: int = 100) -> None:
        source = self._source()
        distinct = self.buffer.scheme.draw == "without_replacement"
        if self.buffer.sampler.drawable < (batch_size * (self.laber or 1) if distinct else 1):
            return  # Too early: the first n-step items are still pending, or too few are stored.
        self.policy.set_training_mode(True)
        self._update_learning_rate(self.policy.optimizer)
        losses, weight_means = [], []
        for _ in range(gradient_steps):
            batch = source.sample(batch_size)
            samples = self.replay_buffer.samples_of(batch.data, self._vec_normalize_env)
            values, targets = self._values(self.q_net, samples), self._targets(samples)
            weights = torch.as_tensor(batch.weights, device=self.device)
            loss = (weights * self._losses(values, targets)).mean()
            self.buffer.update(batch.ids, self._errors(samples, values, targets))
            self.policy.optimizer.zero_grad()
            loss.backward()
            torch.nn.utils.clip_grad_norm_(self.policy.parameters(), self.max_grad_norm)
            self.policy.optimizer.step()
            losses.append(loss.item())
            weight_means.append(batch.weights.mean())
        self._n_updates += gradient_steps
        self.logger.record("train/n_updates", self._n_updates, exclude="tensorboard")
        self.logger.record("train/loss", np.mean(losses))
        self.logger.record("train/weight_mean", float(np.mean(weight_means)))

    def td_errors(self, data: dict[str, Any]) -> NDArray[np.float32]:
        """The errors that stored items would get now: a recorder's `true_errors`."""
        training = self.policy.training
        self.policy.set_training_mode(False)  # A look must not move batch norm's statistics.
        try:
            with torch.no_grad():
                samples = self.replay_buffer.samples_of(data, self._vec_normalize_env)
                values = self._values(self.q_net, samples)
                return self._errors(samples, values, self._targets(samples)).cpu().numpy()
        finally:
            self.policy.set_training_mode(training)

    def load_replay_buffer(self, path: Any, truncate_last_traj: bool = True) -> None:
        """Load what `save_replay_buffer` wrote, with its priorities and its recorder.

        It follows this model's scheme from now on. Without `truncate_last_traj`, pending n-step
        items wait for the same episodes to go on.
        """
        loaded = load_from_pkl(path, self.verbose)
        if not isinstance(loaded, SB3Buffer):
            raise TypeError(
                f"this file holds a {type(loaded).__name__}, not the buffer of a PrioritizedDQN"
            )
        check_for_correct_spaces(self, loaded.observation_space, loaded.action_space)
        if loaded.n_step != self._n_step():
            raise ValueError(
                f"the saved items were built with {loaded.n_step or 'n_steps=1'}, and this model "
                f"needs {self._n_step() or 'n_steps=1'}; use the same n_steps and gamma"
            )
        if loaded.buffer.scheme != self.scheme:
            loaded.buffer.set_scheme(self.scheme)
        if truncate_last_traj:
            loaded.writer.end_episode()
        if self.recorder is not None:
            warnings.warn(
                "this model's recorder stays with the buffer that is being replaced; "
                "model.recorder is now the one that was saved with the loaded buffer, if any",
                stacklevel=2,
            )
        loaded.device = self.device
        self.replay_buffer, self.recorder = loaded, loaded.buffer.recorder

    def _setup_model(self) -> None:
        if self.replay_buffer_class is not None:
            raise ValueError("PrioritizedDQN brings its own buffer: leave out replay_buffer_class")
        if self.optimize_memory_usage:
            raise ValueError("in place of optimize_memory_usage, use storage=pertools.Frames()")
        if unknown := sorted(self.replay_buffer_kwargs.keys() - {"handle_timeout_termination"}):
            raise ValueError(
                f"replay_buffer_kwargs takes handle_timeout_termination, not {unknown}"
            )
        if self.replay_buffer is None:
            buffer = ReplayBuffer(
                self.buffer_size,
                self.scheme,
                seed=self.seed,
                recorder=self.recorder,
                storage=self.storage,
            )
            setting = self.observation_space, self.action_space, self.device, self.n_envs
            self.replay_buffer = SB3Buffer(
                buffer, *setting, self._n_step(), **self.replay_buffer_kwargs
            )
        self._source()  # Refuses a `laber` that cannot work.
        # With n_steps, the base class would prepare a buffer of its own, or refuse dicts.
        n_steps, self.n_steps = self.n_steps, 1
        super()._setup_model()
        self.n_steps, self.replay_buffer_class = n_steps, None

    def _setup_learn(
        self,
        total_timesteps: int,
        callback: Any = None,
        reset_num_timesteps: bool = True,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        if reset_num_timesteps or self._last_obs is None:  # The environments are about to reset.
            self.replay_buffer.writer.end_episode()
        self.replay_buffer.set_n_envs(self.n_envs)
        return super()._setup_learn(total_timesteps, callback, reset_num_timesteps, *args, **kwargs)

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "recorder", "storage"]

    def _n_step(self) -> NStep | None:
        return None if self.n_steps == 1 else NStep(self.n_steps, self.gamma)

    def _source(self) -> ReplayBuffer | LaBER:
        return self.buffer if self.laber is None else LaBER(self.buffer, self._slopes, self.laber)

    def _values(self, network: Any, samples: Any) -> Any:
        return network(samples.observations).gather(1, samples.actions.long())[:, 0]

    def _targets(self, samples: Any) -> Any:
        with torch.no_grad():
            best = self.q_net_target(samples.next_observations).max(1, keepdim=True).values
            discounts = self.gamma if samples.discounts is None else samples.discounts
            return (samples.rewards + (1 - samples.dones) * discounts * best)[:, 0]

    def _losses(self, values: Any, targets: Any) -> Any:
        """One Huber loss an item. LAP's floor and the loss's bend belong at the same error."""
        return torch.nn.functional.huber_loss(values, targets, reduction="none", delta=self._bend())

    def _bend(self) -> float:
        return LearnerLoss.of(self.buffer.scheme).kappa or 1.0

    def _slopes(self, data: dict[str, Any]) -> NDArray[np.float32]:
        """LaBER draws by the size of each item's gradient, and the Huber loss caps that."""
        return self.td_errors(data).clip(-self._bend(), self._bend())

    def _errors(self, samples: Any, values: Any, targets: Any) -> Any:
        """What the scheme wants to hear: the TD errors or, for ReLo, the reducible losses."""
        with torch.no_grad():
            if not LearnerLoss.of(self.buffer.scheme).reducible:
                return targets - values
            lagging = self._values(self.q_net_target, samples)
            return self._losses(values, targets) - self._losses(lagging, targets)
