"""What the prioritized Stable-Baselines3 algorithms share: their buffer, losses and files."""

import copy
import dataclasses
import warnings
from contextlib import suppress
from functools import cached_property, reduce
from operator import attrgetter
from pathlib import Path
from typing import Any, Self

import cloudpickle
import numpy as np
import torch
from gymnasium import spaces
from numpy.typing import NDArray
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common import buffers
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.utils import check_for_correct_spaces
from torch import Tensor
from torch.nn import functional

from pertools.buffer import Batch, LaBER, ReplayBuffer
from pertools.integrations.sb3_buffer import SB3Buffer, read_buffer
from pertools.integrations.sb3_hindsight import HINDSIGHT_KEYWORDS, hindsight_view
from pertools.sampling import Episodes
from pertools.schemes import LearnerLoss, Proportional, Scheme, Uniform
from pertools.storage import Disk
from pertools.storage.folder import INDEX
from pertools.support.checks import whole_number
from pertools.views import NStep

FORMAT_VERSION = 1
TIMEOUTS = "handle_timeout_termination"
NO_EPISODES = "this buffer was saved without hindsight, so it knows no episodes"


class PrioritizedAlgorithm(OffPolicyAlgorithm):
    """Goes before an off-policy algorithm among a class's bases, and gives it a pertools buffer.

    The class supplies `_values`, `_targets` and `_learn_from`. Values are tensors of shape
    (items, critics), and targets of shape (items, 1).
    """

    # The algorithm's own loss is a Huber loss with this threshold or, if None, δ² or half of it.
    _own_kappa: float | None = None
    _halves_squares = False

    _loaded = False
    _overrides: frozenset[str] = frozenset()  # the settings that were given to `load`
    _next_seed: int | None = None  # from `set_random_seed`, for a buffer that is loaded later
    _saved_replay: dict[str, Any] | None = None
    replay_buffer_class: Any
    replay_buffer_kwargs: dict[str, Any]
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
        self.scheme: Any = scheme
        self.recorder = recorder
        self.storage = storage
        self.laber = laber
        super().__init__(policy, env, *args, **kwargs)

    @property
    def buffer(self) -> ReplayBuffer:
        """The pertools buffer that holds the transitions."""
        return self.replay_buffer.buffer

    def train(self, gradient_steps: int, batch_size: int = 100) -> None:
        """Take `gradient_steps` steps, each on a new batch, and update the priorities.

        Args:
            gradient_steps: How many steps to take.
            batch_size: The items in each batch; by default 100.
        """
        distinct = self.buffer.scheme.draw == "without_replacement"
        sampler = self.buffer.sampler
        needed = max(sampler.min_size, distinct * batch_size * (self.laber or 1))
        if sampler.drawable < needed:
            return  # Too early: the first n-step items are still pending, or too few are stored.
        self.policy.set_training_mode(True)
        parts = self._get_torch_save_params()[0]
        self._update_learning_rate([attrgetter(p)(self) for p in parts if p.endswith("optimizer")])
        source = LaBER(self.buffer, self._slopes, self.laber) if self.laber else self.buffer
        logs: dict[str, list[float]] = {}
        for step in range(gradient_steps):
            batch = source.sample(batch_size, view=self.replay_buffer.view)
            self._n_updates += 1
            measured = self._learn_from(batch, self._samples(batch.data), step)
            measured["weight_mean"] = float(batch.weights.sum()) / batch_size
            for name, value in measured.items():
                logs.setdefault(name, []).append(value)
            if sampler.drawable < needed:
                break  # The items have had their `max_replays`.
        self.logger.record("train/n_updates", self._n_updates, exclude="tensorboard")
        for name, values in logs.items():
            self.logger.record(f"train/{name}", sum(values) / len(values))

    def td_errors(self, data: dict[str, Any]) -> NDArray[np.float32]:
        """The errors that the items in `data` would get now: a recorder's `true_errors`.

        Of several critics' errors an item gets the largest in size, with its sign. Where the
        targets are noisy they are one draw, which leaves PyTorch's random stream as it was.
        """
        training = self.policy.training
        gpus = [self.device] if self.device.type == "cuda" else []
        self.policy.set_training_mode(False)  # Measuring must not move batch norm's statistics.
        try:
            with torch.no_grad(), torch.random.fork_rng(gpus):
                samples = self._samples(data)
                return self._errors(samples, self._values(samples), self._targets(samples))
        finally:
            self.policy.set_training_mode(training)

    def set_random_seed(self, seed: int | None = None) -> None:
        """Seed all that the parent class does, and the buffer's draws, unless `seed` is None."""
        super().set_random_seed(seed)
        adapter = vars(self).get("replay_buffer")
        if seed is not None and adapter is not NotImplemented:  # It is that during the setup.
            self._next_seed = seed
            if adapter is not None:
                adapter.buffer.reseed(seed)

    def save(self, path: Any, exclude: Any = None, include: Any = None) -> None:
        """Save the model with its scheme, its storage and how far its schedules have come.

        The parent class can load the file, even where pertools is not installed. A `Disk` buffer
        is flushed, so that its folder goes with this file.

        Args:
            path: A path or an open binary file.
            exclude: Names of attributes to leave out.
            include: Names of attributes to save that are left out by default.
        """
        saved = copy.copy(self)
        if "replay_buffer" in vars(self):
            saved.scheme = scheme = self.buffer.scheme
            saved._saved_replay = {
                "version": FORMAT_VERSION,
                "progress": list(self.buffer.sampler.progress),
                "schedules": [repr(scheme.alpha), repr(scheme.beta)],
            }
            if self._disk():
                with suppress(ValueError):  # A closed buffer has been flushed.
                    self.buffer.flush()
        # As bytes, these name no class of ours to the library that unpickles them.
        saved.scheme = cloudpickle.dumps(saved.scheme)
        saved.storage = cloudpickle.dumps(_to_reopen(self.storage))
        if self.replay_buffer_class is None and isinstance(self.observation_space, spaces.Dict):
            # Left to choose a buffer, the parent class would refuse dicts with n_steps.
            saved.replay_buffer_class = buffers.DictReplayBuffer
        super(PrioritizedAlgorithm, saved).save(path, exclude, include)

    @classmethod
    def load(cls, path: Any, *args: Any, **kwargs: Any) -> Self:
        """Load a model of this class or of its parent, with the arguments of the parent's `load`.

        Its buffer is empty, or is the one in its `Disk` folder, and its schedules go on.

        Args:
            path: A path or an open binary file.
            *args: As for the parent class: first the environment.
            **kwargs: As for the parent class. `scheme`, `recorder`, `storage` and any other
                setting replace what was saved.
        """
        overrides = frozenset({*kwargs, *(kwargs.get("custom_objects") or ())})
        return super().load(path, *args, _loaded=True, _overrides=overrides, **kwargs)

    def save_replay_buffer(self, path: Any) -> None:
        """Pickle the buffer, with its priorities and recorder, to a `path` or an open file."""
        self.replay_buffer.write(path, self._disk())

    def load_replay_buffer(self, path: Any, truncate_last_traj: bool = True) -> None:
        """Load what `save_replay_buffer` wrote. It follows this model's scheme from now on.

        If the model has a `Disk`, the loaded items replace those in its folder.

        Args:
            path: A path or an open binary file. Unpickling can run any code.
            truncate_last_traj: End the episodes that were under way, as by default. If False,
                their pending n-step items wait for the same episodes to go on.
        """
        disk = self._disk()

        def make_way(loaded: Any) -> None:
            self._check_fits(loaded)
            if disk and "replay_buffer" in vars(self):
                self.__dict__.pop("replay_buffer").buffer.close()
                # If the loading fails, the model opens its folder again.
                self.storage = _to_reopen(self.storage)
                self._loaded = True

        self.replay_buffer = self._adopted(read_buffer(path, disk, make_way), truncate_last_traj)

    @cached_property
    def replay_buffer(self) -> Any:  # type: ignore[override]
        """The buffer as Stable-Baselines3 sees it.

        A loaded model opens its `Disk` folder only when it is needed, so it can play meanwhile.
        """
        disk = self._disk()
        n_step = self._n_step()
        reopen = self._loaded and disk and not disk.overwrite and Path(disk.folder, INDEX).exists()
        buffer = self._reopened(disk) if disk and reopen else self._new_buffer()
        setting = self.observation_space, self.action_space, self.device, self.n_envs
        timeouts = self.replay_buffer_kwargs.get(TIMEOUTS, True)
        adapter = SB3Buffer(buffer, *setting, n_step, timeouts)
        adapter.for_hindsight = self._relabels()
        adapter.view = hindsight_view(self)
        return self._adopted(adapter, end_episodes=True) if reopen else adapter

    def _new_buffer(self) -> ReplayBuffer:
        seed = self.seed if self._next_seed is None else self._next_seed
        buffer = ReplayBuffer(
            self.buffer_size,
            self.scheme,
            # Unseeded, the parent's draws follow NumPy's global seed.
            seed=np.random.randint(2**31) if seed is None else seed,  # noqa: NPY002
            storage=self.storage,
            recorder=None if self._loaded else self.recorder,
            episodes=Episodes() if self._relabels() else None,
        )
        if self._loaded:  # A recorder counts from the step at which it is attached.
            buffer.sampler.progress = self._saved_progress()
            buffer.recorder = self.recorder
        return buffer

    def _reopened(self, disk: Disk) -> ReplayBuffer:
        buffer = ReplayBuffer.load(disk.folder, allow_pickle=True)
        if self._relabels() and not buffer.links_steps:
            problem = NO_EPISODES
        elif "buffer_size" in self._overrides and self.buffer_size != buffer.capacity:
            problem = (
                f"the buffer in {disk.folder} has a capacity of {buffer.capacity:,}, which "
                f"buffer_size={self.buffer_size} cannot change"
            )
        else:
            if "seed" in self._overrides:
                buffer.reseed(self.seed)
            if buffer.recorder is None:
                buffer.recorder = self.recorder
            return buffer
        buffer.close()
        raise ValueError(f"{problem}: give load another storage=")

    # The hooks that Stable-Baselines3 calls.

    def _setup_model(self) -> None:
        if self._loaded:
            self._read_saved_settings()
        if self.scheme is None:
            self.scheme = Proportional() if self.laber is None else Uniform()
        self._check_arguments()
        # The parent must find a buffer and one-step returns, or it would allocate its own.
        own = self.replay_buffer, self.replay_buffer_class, self.n_steps
        self.replay_buffer = NotImplemented
        self.n_steps = 1
        super()._setup_model()
        self.replay_buffer, self.replay_buffer_class, self.n_steps = own
        if self.replay_buffer is None:
            del self.replay_buffer
        if not (self._loaded and self._disk()):
            _ = self.replay_buffer  # Builds it now, so that a refusal comes at once.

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
        self.replay_buffer.view = hindsight_view(self)  # `set_env` may have replaced the env.
        self._next_seed = None
        return super()._setup_learn(total_timesteps, callback, reset_num_timesteps, *args, **kwargs)

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "recorder", "_loaded", "_overrides", "_next_seed"]

    # What each algorithm supplies.

    def _values(self, samples: Any, *, lagging: bool = False) -> Tensor:
        """Each critic's value of the stored actions; with `lagging`, each target network's."""
        raise NotImplementedError

    def _targets(self, samples: Any) -> Tensor:
        raise NotImplementedError

    def _learn_from(self, batch: Batch, samples: Any, step: int) -> dict[str, float]:
        """The `step`-th gradient step of one `train` call. Returns what to log."""
        raise NotImplementedError

    # Losses and errors.

    def _critic_loss(self, batch: Batch, samples: Any, targets: Tensor) -> Tensor:
        """The weighted loss, summed over the critics. The items get their unweighted errors."""
        values = self._values(samples)
        self.buffer.update(batch.ids, self._errors(samples, values.detach(), targets))
        weights = torch.as_tensor(batch.weights[:, None] / len(values), device=self.device)
        return (weights * self._losses(values, targets)).sum()

    def _bootstrapped(self, samples: Any, next_values: Tensor) -> Tensor:
        discounts = self.gamma if samples.discounts is None else samples.discounts
        return samples.rewards + (1 - samples.dones) * discounts * next_values

    def _kappa(self) -> float | None:
        return LearnerLoss.of(self.buffer.scheme).kappa or self._own_kappa

    def _losses(self, values: Tensor, targets: Tensor) -> Tensor:
        targets = targets.expand_as(values)
        if kappa := self._kappa():
            return functional.huber_loss(values, targets, reduction="none", delta=kappa)
        squares = functional.mse_loss(values, targets, reduction="none")
        return squares / 2 if self._halves_squares else squares

    def _errors(self, samples: Any, values: Tensor, targets: Tensor) -> NDArray[np.float32]:
        if LearnerLoss.of(self.buffer.scheme).reducible:
            with torch.no_grad():
                irreducible = self._losses(self._values(samples, lagging=True), targets)
            return (self._losses(values, targets) - irreducible).cpu().numpy().max(1)
        errors = (targets - values).cpu().numpy()
        return reduce(lambda a, b: np.where(abs(b) > abs(a), b, a), errors.T)

    def _slopes(self, data: dict[str, Any]) -> NDArray[np.float32]:
        """LaBER draws by the size of each item's gradient, which a Huber loss caps."""
        kappa = self._kappa() or np.inf
        return self.td_errors(data).clip(-kappa, kappa)

    # The buffer.

    def _relabels(self) -> bool:
        return self.replay_buffer_class is HerReplayBuffer

    def _samples(self, data: dict[str, Any]) -> Any:
        return self.replay_buffer.samples_of(data, self.get_vec_normalize_env())

    def _n_step(self) -> NStep | None:
        return None if self.n_steps == 1 else NStep(self.n_steps, self.gamma)

    def _disk(self) -> Disk | None:
        parts = self.storage if isinstance(self.storage, list | tuple) else [self.storage]
        return next((part for part in parts if isinstance(part, Disk)), None)

    def _check_arguments(self) -> None:
        if self.replay_buffer_class not in (None, HerReplayBuffer):
            raise ValueError(
                f"{type(self).__name__} brings its own buffer: leave out replay_buffer_class, or "
                "give HerReplayBuffer itself for hindsight"
            )
        whole_number("n_steps", self.n_steps, 1)
        if self.optimize_memory_usage:
            raise ValueError("in place of optimize_memory_usage, use storage=pertools.Frames()")
        if unknown := sorted(self.replay_buffer_kwargs.keys() - self._buffer_keywords()):
            raise ValueError(f"replay_buffer_kwargs takes {self._buffer_keywords()}, not {unknown}")
        hindsight_view(self)
        if self.laber is not None:  # On a stand-in, so that a refusal overwrites no `Disk`.
            LaBER(ReplayBuffer(self.buffer_size, self.scheme), self._slopes, self.laber)

    def _buffer_keywords(self) -> list[str]:
        return [TIMEOUTS, *HINDSIGHT_KEYWORDS] if self._relabels() else [TIMEOUTS]

    def _read_saved_settings(self) -> None:
        """Unpack what `save` packed, and drop what a model says about a buffer of the library's."""
        if self._saved_replay and self._saved_replay["version"] > FORMAT_VERSION:
            raise ValueError("this model was saved by a later version of pertools: upgrade it")
        if self._saved_replay is None and self.replay_buffer_class is not None:
            self._read_parents_n_steps()
            # A model of the parent class: whatever scheme it gets starts from its beginning.
            self._saved_replay = {"version": FORMAT_VERSION, "progress": [0] * 3, "schedules": []}
        for name in ("scheme", "storage"):
            if isinstance(getattr(self, name), bytes):
                setattr(self, name, cloudpickle.loads(getattr(self, name)))
        # A subclass of HerReplayBuffer stays, to be refused: dropping it would end the relabelling.
        if not issubclass(self.replay_buffer_class or object, HerReplayBuffer):
            self.replay_buffer_class = None
        self.optimize_memory_usage = False
        kept = self.replay_buffer_kwargs.keys() & self._buffer_keywords()
        self.replay_buffer_kwargs = {name: self.replay_buffer_kwargs[name] for name in kept}

    def _read_parents_n_steps(self) -> None:
        """The parent's buffer decides its returns, whatever the model's own settings say."""
        is_n_step = issubclass(self.replay_buffer_class, buffers.NStepReplayBuffer)
        defaults: dict[str, Any] = {"n_steps": 3, "gamma": 0.99}
        keywords = defaults | self.replay_buffer_kwargs
        if "n_steps" not in self._overrides:
            self.n_steps = keywords["n_steps"] if is_n_step else 1
        if is_n_step and "gamma" not in self._overrides and keywords["gamma"] != self.gamma:
            raise ValueError(
                f"the saved model has gamma={self.gamma}, and its NStepReplayBuffer discounted "
                f"by {keywords['gamma']}: choose one with load(..., gamma=)"
            )

    def _saved_progress(self) -> tuple[int, int, int]:
        """A schedule that was saved goes on, and a new one starts from its beginning."""
        if self._saved_replay is None:  # Saved by pertools 0.1.
            return self._n_updates, 0, 0
        steps, alpha_began, beta_began = self._saved_replay["progress"]
        alpha, beta = self._saved_replay["schedules"] or (None, None)
        return (
            steps,
            alpha_began if alpha == repr(self.scheme.alpha) else steps,
            beta_began if beta == repr(self.scheme.beta) else steps,
        )

    def _check_fits(self, loaded: Any) -> None:
        if not isinstance(loaded, SB3Buffer):
            raise TypeError(
                f"this file holds a {type(loaded).__name__}, not the buffer of a "
                f"{type(self).__name__}"
            )
        check_for_correct_spaces(self, loaded.observation_space, loaded.action_space)  # type: ignore[arg-type]
        if self._relabels() and not loaded.for_hindsight:
            raise ValueError(f"{NO_EPISODES}: go on without it")
        saved = loaded.n_step and NStep(loaded.n_step.n, loaded.n_step.gamma)
        if saved != self._n_step():
            raise ValueError(
                f"the saved items were built with {loaded.n_step or 'n_steps=1'}, and this model "
                f"needs {self._n_step() or 'n_steps=1'}; use the same n_steps and gamma"
            )

    def _adopted(self, loaded: SB3Buffer, end_episodes: bool) -> SB3Buffer:
        if loaded.buffer.scheme != self.scheme:
            loaded.buffer.set_scheme(self.scheme)
        if end_episodes:
            loaded.writer.end_episode()
        if self.recorder not in (None, loaded.buffer.recorder):
            warnings.warn(
                "this model's recorder stays with the buffer that is being replaced; "
                "model.recorder is now the one that was saved with the loaded buffer, if any",
                stacklevel=3,
            )
        if self._next_seed is not None:
            loaded.buffer.reseed(self._next_seed)
        loaded.device = self.device
        loaded.view = hindsight_view(self)
        self.recorder = loaded.buffer.recorder
        return loaded


def _to_reopen(storage: Any) -> Any:
    """The same storage, but a `Disk` that is found from any folder and is never overwritten."""
    if isinstance(storage, Disk):
        return dataclasses.replace(storage, folder=Path(storage.folder).absolute(), overwrite=False)
    return list(map(_to_reopen, storage)) if isinstance(storage, list | tuple) else storage
