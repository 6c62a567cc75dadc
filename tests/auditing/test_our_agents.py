"""Our own n-step returns and losses, under the audits."""

from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest

import pertools as pt

N_STEP = pt.NStep(3, 0.9)


class View:
    view = N_STEP

    def __init__(self, capacity, seed):
        self.writer = self.buffer = pt.ReplayBuffer(capacity, seed=seed, episodes=pt.Episodes())

    def add(self, tag, reward, terminated, truncated):
        flags = {"terminated": terminated, "truncated": truncated}
        self.writer.add({"obs": tag, "reward": reward, "next_obs": tag + 1, **flags})

    def sample(self, k):
        data = self.buffer.sample(k, view=self.view).data
        return data["obs"], data["reward"], data["next_obs"], data["discount"]


class StepWriter(View):
    view = None

    def __init__(self, capacity, seed):
        self.buffer = pt.ReplayBuffer(capacity, seed=seed)
        self.writer = pt.StepWriter(self.buffer, N_STEP)


class EnvWriter(View):
    view = None
    is_over = True

    def __init__(self, capacity, seed):
        self.buffer = pt.ReplayBuffer(capacity, seed=seed)
        self.writer = pt.EnvWriter(self.buffer, n_step=N_STEP, autoreset="disabled")

    def add(self, tag, reward, terminated, truncated):
        if self.is_over:
            self.writer.reset(tag)
        self.writer.step(0, tag + 1, reward, terminated, truncated)
        self.is_over = terminated or truncated


def all_passed(report):
    return {verdict.status for verdict in report.verdicts} == {"passed"}


@pytest.mark.parametrize("make", [View, StepWriter, EnvWriter])
def test_n_step_returns(make):
    report = pt.audit_returns(make, 3, 0.9)
    assert all_passed(report), report


@pytest.mark.parametrize(("name", "critics"), [("DQN", 1), ("SAC", 2), ("TD3", 2)])
def test_the_losses_for_stable_baselines3(name, critics):
    sb3 = pytest.importorskip("pertools.integrations.sb3", exc_type=ImportError)
    import torch

    model = object.__new__(getattr(sb3, f"Prioritized{name}"))
    buffer = SimpleNamespace(scheme=pt.Proportional(), update=lambda *_: None)
    model.replay_buffer = SimpleNamespace(buffer=buffer)
    model.device = "cpu"
    model._values = torch.as_tensor

    def loss(p, t, w):
        batch = SimpleNamespace(ids=None, weights=w)
        return model._critic_loss(batch, p, torch.as_tensor(t[:, :1]))

    report = pt.audit_loss(loss, (critics,), batch_sizes=[4])
    assert all_passed(report), report


def test_the_gradient_of_the_dqn_workload():
    """It writes its gradient by hand. Times the errors, that is a loss as linear in the weights."""
    torch = pytest.importorskip("torch", reason="needs the torch extra")
    from pertools.study.workloads.dqn_agent import DQNAgent

    agent = object.__new__(DQNAgent)
    vars(agent).update(kappa=1.0, reducible=False, settings={"priority": "td"}, optimizer=Mock())
    agent.online = SimpleNamespace(forward=lambda values: values)
    agent._targets = lambda data: data["targets"]

    def loss(p, t, w):
        values = torch.tensor(p, requires_grad=True)
        agent.learn({"obs": values, "action": np.ones(len(p), int), "targets": t[:, 1]}, w)
        return (values.grad.numpy() * (p - t)).sum()

    report = pt.audit_loss(loss, (2,), batch_sizes=[4])
    assert all_passed(report), report
