"""Stable-Baselines3's off-policy algorithms with prioritized replay."""

import inspect
from typing import Any

try:
    import torch
    from stable_baselines3 import DDPG, DQN, SAC, TD3
    from stable_baselines3.common.utils import polyak_update
    from torch import Tensor
except ImportError as error:
    raise ImportError(f"{__name__} needs the extra: pip install 'pertools[sb3]'") from error

from pertools.buffer import Batch
from pertools.integrations.sb3_base import PrioritizedAlgorithm
from pertools.support.checks import true_or_false

__all__ = ["PrioritizedDDPG", "PrioritizedDQN", "PrioritizedSAC", "PrioritizedTD3"]


class PrioritizedDQN(PrioritizedAlgorithm, DQN):  # type: ignore[misc]
    """`stable_baselines3.DQN`, replaying as `scheme` says.

    The weights multiply each item's Huber loss, and priorities come from the unweighted errors.

    >>> import pertools as pt
    >>> model = PrioritizedDQN("MlpPolicy", "CartPole-v1", scheme=pt.RankBased(), buffer_size=500)
    >>> len(model.learn(120).buffer)
    120
    """

    _own_kappa = 1.0

    def _values(self, samples: Any, *, lagging: bool = False) -> Tensor:
        network = self.q_net_target if lagging else self.q_net
        return network(samples.observations).gather(1, samples.actions.long())

    @torch.no_grad()
    def _targets(self, samples: Any) -> Tensor:
        best = self.q_net_target(samples.next_observations).amax(1, keepdim=True)
        return self._bootstrapped(samples, best)

    def _learn_from(self, batch: Batch, samples: Any, step: int) -> dict[str, float]:
        loss = self._critic_loss(batch, samples, self._targets(samples))
        self.policy.optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(self.policy.parameters(), self.max_grad_norm)
        self.policy.optimizer.step()
        return {"loss": loss.item()}


class _ActorCritic(PrioritizedAlgorithm):
    critic: Any
    critic_target: Any
    actor: Any

    def __init__(
        self, policy: Any, env: Any, *args: Any, weight_actor: bool = False, **kwargs: Any
    ) -> None:
        self.weight_actor = true_or_false("weight_actor", weight_actor)
        super().__init__(policy, env, *args, **kwargs)

    def _values(self, samples: Any, *, lagging: bool = False) -> Tensor:
        critics = self.critic_target if lagging else self.critic
        return torch.cat(critics(samples.observations, samples.actions), 1)

    def _actor_loss(self, batch: Batch, losses: Tensor) -> Tensor:
        if self.weight_actor:
            losses = losses * torch.as_tensor(batch.weights[:, None], device=self.device)
        return losses.mean()


class PrioritizedSAC(_ActorCritic, SAC):  # type: ignore[misc]
    """`stable_baselines3.SAC`, replaying as `scheme` says.

    The weights multiply each item's loss in every critic, and an item's error is the largest of
    its critics'. The entropy coefficient's loss is never weighted.

    >>> import pertools as pt
    >>> model = PrioritizedSAC("MlpPolicy", "Pendulum-v1", scheme=pt.LAP(), buffer_size=500)
    >>> len(model.learn(102).buffer)
    102
    """

    _halves_squares = True

    @torch.no_grad()
    def _targets(self, samples: Any) -> Tensor:
        actions, log_probs = self.actor.action_log_prob(samples.next_observations)
        values = _lowest(self.critic_target(samples.next_observations, actions))
        return self._bootstrapped(samples, values - self._entropy_weight() * log_probs[:, None])

    def _entropy_weight(self) -> Tensor:
        learned = self.log_ent_coef
        return self.ent_coef_tensor if learned is None else learned.detach().exp()

    def _learn_from(self, batch: Batch, samples: Any, step: int) -> dict[str, float]:
        if self.use_sde:
            self.actor.reset_noise()
        actions, log_probs = self.actor.action_log_prob(samples.observations)
        entropy_weight = self._entropy_weight()
        logs = {"ent_coef": entropy_weight.item()}

        critic_loss = self._critic_loss(batch, samples, self._targets(samples))
        logs["critic_loss"] = _descend(self.critic.optimizer, critic_loss)
        values = _lowest(self.critic(samples.observations, actions))
        actor_loss = self._actor_loss(batch, entropy_weight * log_probs[:, None] - values)
        logs["actor_loss"] = _descend(self.actor.optimizer, actor_loss)
        if self.log_ent_coef is not None:
            shortfall = (log_probs.detach() + self.target_entropy).mean()  # type: ignore[operator]
            loss = -self.log_ent_coef * shortfall
            logs["ent_coef_loss"] = _descend(self.ent_coef_optimizer, loss)

        if step % self.target_update_interval == 0:
            polyak_update(self.critic.parameters(), self.critic_target.parameters(), self.tau)
            polyak_update(self.batch_norm_stats, self.batch_norm_stats_target, 1.0)
        return logs


class PrioritizedTD3(_ActorCritic, TD3):  # type: ignore[misc]
    """`stable_baselines3.TD3`, replaying as `scheme` says.

    The weights multiply each item's loss in every critic, and an item's error is the largest of
    its critics'.
    """

    @torch.no_grad()
    def _targets(self, samples: Any) -> Tensor:
        noise = torch.empty_like(samples.actions).normal_(0, self.target_policy_noise)
        noise.clamp_(-self.target_noise_clip, self.target_noise_clip)
        actions = (self.actor_target(samples.next_observations) + noise).clamp_(-1, 1)
        values = _lowest(self.critic_target(samples.next_observations, actions))
        return self._bootstrapped(samples, values)

    def _learn_from(self, batch: Batch, samples: Any, step: int) -> dict[str, float]:
        critic_loss = self._critic_loss(batch, samples, self._targets(samples))
        logs = {"critic_loss": _descend(self.critic.optimizer, critic_loss)}
        if self._n_updates % self.policy_delay == 0:
            values = self.critic.q1_forward(samples.observations, self.actor(samples.observations))
            logs["actor_loss"] = _descend(self.actor.optimizer, self._actor_loss(batch, -values))
            polyak_update(self.critic.parameters(), self.critic_target.parameters(), self.tau)
            polyak_update(self.actor.parameters(), self.actor_target.parameters(), self.tau)
            polyak_update(self.critic_batch_norm_stats, self.critic_batch_norm_stats_target, 1.0)
            polyak_update(self.actor_batch_norm_stats, self.actor_batch_norm_stats_target, 1.0)
        return logs


class PrioritizedDDPG(PrioritizedTD3, DDPG):  # type: ignore[misc]
    """`stable_baselines3.DDPG`, replaying as `scheme` says.

    The weights multiply each item's loss in the critic, and priorities come from its errors.
    """


def _lowest(values: tuple[Tensor, ...]) -> Tensor:
    return torch.cat(values, 1).min(1, keepdim=True).values


def _descend(optimizer: Any, loss: Tensor) -> float:
    optimizer.zero_grad()
    # Naming the parameters spares the actor's step the critics' gradients, which nothing reads.
    groups = optimizer.param_groups
    loss.backward(inputs=[p for group in groups for p in group["params"] if p.requires_grad])
    optimizer.step()
    return loss.item()


_ARGUMENTS = """

Args:
    policy: As for the parent class.
    env: As for the parent class.
    *args: As for the parent class.
    scheme: Any scheme; by default `Proportional()`. Its schedules move once a gradient step.
    recorder: A `Recorder`, which watches the buffer. By default there is none.
    storage: As for `ReplayBuffer`, such as `Disk(folder)`, or `Frames()` in place of
        `optimize_memory_usage`; by default memory.
    laber: Draw with `LaBER` from this multiple of the batch size, under `Uniform()`. By
        default the scheme draws.
    **kwargs: As for the parent class, with its arguments for hindsight replay.
"""
_WEIGHT_ACTOR = "    weight_actor: Multiply the actor's loss by the weights too; by default not.\n"

for _kind in (PrioritizedDQN, PrioritizedSAC, PrioritizedTD3, PrioritizedDDPG):
    _own = _WEIGHT_ACTOR if issubclass(_kind, _ActorCritic) else ""
    _kind.__doc__ = f"{inspect.getdoc(_kind)}{_ARGUMENTS}{_own}"
