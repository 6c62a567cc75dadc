"""Stable-Baselines3's off-policy algorithms with prioritized replay."""

from typing import Any

try:
    import torch
    from stable_baselines3 import DQN
    from torch import Tensor
except ImportError as error:
    raise ImportError(f"{__name__} needs the extra: pip install 'pertools[sb3]'") from error

from pertools.buffer import Batch
from pertools.integrations.sb3_base import PrioritizedAlgorithm

__all__ = ["PrioritizedDQN"]


class PrioritizedDQN(PrioritizedAlgorithm, DQN):  # type: ignore[misc]
    """`stable_baselines3.DQN`, replaying as `scheme` says.

    The weights multiply each item's Huber loss, and priorities come from the unweighted errors.

    >>> import pertools as pt
    >>> model = PrioritizedDQN("MlpPolicy", "CartPole-v1", scheme=pt.RankBased(), buffer_size=500)
    >>> len(model.learn(120).buffer)
    120

    Args:
        policy: As for `DQN`.
        env: As for `DQN`.
        *args: As for `DQN`.
        scheme: Any scheme; by default `Proportional()`. Its schedules move once a gradient step.
        recorder: A `Recorder`, which watches the buffer. By default there is none.
        storage: As for `ReplayBuffer`, such as `Frames()` or `Disk(folder)`; by default memory.
        laber: Draw with `LaBER` from this multiple of the batch size, under `Uniform()`.
        **kwargs: As for `DQN`. `Frames()` replaces `optimize_memory_usage`.
    """

    _own_kappa = 1.0

    def _values(self, samples: Any, *, lagging: bool = False) -> Tensor:
        network = self.q_net_target if lagging else self.q_net
        return network(samples.observations).gather(1, samples.actions.long())

    @torch.no_grad()
    def _targets(self, samples: Any) -> Tensor:
        best = self.q_net_target(samples.next_observations).amax(1, keepdim=True)
        return self._bootstrapped(samples, best)

    def _optimizers(self) -> list[Any]:
        return [self.policy.optimizer]

    def _learn_from(self, batch: Batch, samples: Any, step: int) -> dict[str, float]:
        loss = self._critic_loss(batch, samples, self._targets(samples))
        self.policy.optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(self.policy.parameters(), self.max_grad_norm)
        self.policy.optimizer.step()
        return {"loss": loss.item()}
