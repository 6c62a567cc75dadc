import copy
from unittest import mock

import numpy as np
import pytest

import pertools as pt
from pertools.study import DQN, Study
from tests.study.helpers import (
    assert_pser_spreads_within_episodes,
    assert_same_tables,
    one_run,
    run,
)

torch = pytest.importorskip("torch", reason="the DQN workload needs PyTorch")
gym = pytest.importorskip("gymnasium", reason="the DQN workload needs Gymnasium")

from pertools.study.workloads.dqn_agent import DQNAgent, QNetwork  # noqa: E402

SHORT = {"steps": 200, "learning_starts": 50, "batch_size": 8, "hidden": [16], "train_every": 5}


def agent_and_batch(reducible=False, **options):
    space, rng = gym.spaces.Box(-9, 9, (3,)), np.random.default_rng(0)
    settings = DQN(hidden=8, step_size=0.01, discount=0.9, **options).settings()
    loss = pt.LearnerLoss(reducible=reducible)
    agent = DQNAgent(space, 4, settings, loss, seed=0)
    agent.target = DQNAgent(space, 4, settings, loss, seed=1).target
    return agent, {
        "obs": rng.normal(size=(32, 3)).astype("f4"),
        "action": rng.integers(4, size=32),
        "reward": rng.normal(size=32).astype("f4"),
        "next_obs": 3 * rng.normal(size=(32, 3)).astype("f4"),
        "terminated": rng.random(32) < 0.3,
    }


def textbook(online, target, data, judged=None):
    """The TD errors and Huber losses of the network `judged`."""
    rows = np.arange(32)
    later = target(data["next_obs"])[rows, online(data["next_obs"]).argmax(1)].detach()
    goal = torch.tensor(data["reward"]) + 0.9 * later * torch.tensor(~data["terminated"])
    q = (judged or online)(data["obs"])[rows, data["action"]]
    return (goal - q).detach().numpy(), torch.nn.functional.huber_loss(q, goal, reduction="none")


def test_a_step_has_the_gradient_of_the_weighted_double_dqn_loss():
    agent, data = agent_and_batch()
    twin, weights = copy.deepcopy(agent.online), np.linspace(0.1, 1, 32, dtype="f4")
    errors, losses = textbook(twin, agent.target, data)
    (torch.tensor(weights) * losses).mean().backward()
    np.testing.assert_allclose(agent.errors(data), errors, atol=1e-6)
    np.testing.assert_allclose(agent.learn(data, weights), errors, atol=1e-6)
    for ours, theirs in zip(agent.online.parameters(), twin.parameters(), strict=True):
        torch.testing.assert_close(ours.grad, theirs.grad)
    agent.sync_target()
    torch.testing.assert_close(agent.target(data["obs"]), agent.online(data["obs"]))


def test_the_loss_bends_where_the_scheme_says(tmp_path):
    gradients, backward = [], torch.Tensor.backward

    def spy(q, gradient):
        gradients.append(gradient.abs().max().item() * len(q))
        backward(q, gradient)

    with mock.patch.object(torch.Tensor, "backward", spy):
        one_run(DQN(**SHORT), pt.LAP(kappa=0.01), tmp_path)
    assert max(gradients) == pytest.approx(0.01)


def test_relo_is_given_the_online_loss_minus_the_targets():
    agent, data = agent_and_batch(reducible=True)
    online, target = (
        textbook(agent.online, agent.target, data, judged)[1].detach().numpy()
        for judged in (agent.online, agent.target)
    )
    np.testing.assert_allclose(agent.errors(data), online - target, atol=1e-6)


def test_plain_dqn_with_centred_rmsprop_and_the_loss_as_priority():
    options = {"optimizer": "centered_rmsprop", "optimizer_decay": 0.9, "optimizer_eps": 0.01}
    agent, data = agent_and_batch(double=False, priority="loss", **options)
    twin, weights = copy.deepcopy(agent.online), np.linspace(0.1, 1, 32, dtype="f4")
    rmsprop = torch.optim.RMSprop(twin.parameters(), 0.01, alpha=0.9, eps=0.01, centered=True)
    for _ in range(5):
        losses = textbook(agent.target, agent.target, data, judged=twin)[1]
        rmsprop.zero_grad()
        (torch.tensor(weights) * losses).mean().backward()
        rmsprop.step()
        np.testing.assert_allclose(agent.learn(data, weights), losses.detach(), atol=1e-5)
    torch.testing.assert_close([*agent.online.parameters()], [*twin.parameters()])


class Counting(gym.Env):
    """Its k-th episode is one step, which pays k."""

    observation_space = action_space = gym.spaces.Discrete(2)
    episodes = 0

    def reset(self, *, seed=None, options=None):
        return 0, {}

    def step(self, action):
        self.episodes += 1
        return 0, self.episodes, True, False, {}


def test_epsilon_falls_from_explore_from_and_smoothing_gives_a_moving_average(tmp_path):
    gym.register("Counting-v0", Counting)
    falling = {"explore_from": 120, "explore_share": 0, "final_epsilon": 0}
    workload = DQN("Counting-v0", smoothing=0.9, score_share=0.1, **SHORT | falling)
    with mock.patch.object(DQNAgent, "act", return_value=0) as greedy:
        score = one_run(workload, pt.Uniform(), tmp_path).score
    assert greedy.call_count == 80
    steps = np.arange(184, 201, 4)
    assert score == pytest.approx(np.mean(steps - 9 * (1 - 0.9**steps)))


@pytest.mark.parametrize(
    "settings",
    [{"optimizer": "sgd"}, {"optimizer_decay": 1}, {"smoothing": 1}, {"priority": "rank"}],
    ids=str,
)
def test_a_bad_setting_is_named(settings):
    with pytest.raises(ValueError, match=next(iter(settings))):
        DQN(**settings)


class Matching(gym.Env):
    """Pays 1 for naming the cue, with actions that start at 5, and reuses its one array."""

    observation_space = gym.spaces.Box(0, 1, (2,))
    action_space = gym.spaces.Discrete(2, start=5)

    def __init__(self):
        self.cue = np.zeros(2, dtype="f4")

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue[:] = np.eye(2)[self.np_random.integers(2)]
        return self.cue, {}

    def step(self, action):
        reward = float(action - 5 == self.cue.argmax())
        self.cue[:] = 0
        return self.cue, reward, True, False, {}


def test_it_learns(tmp_path):
    gym.register("Matching-v0", Matching)
    settings = {**SHORT, "steps": 600, "step_size": 0.01, "final_epsilon": 0}
    assert one_run(DQN("Matching-v0", **settings), pt.Proportional(), tmp_path).score == 1


@pytest.mark.parametrize("env", ["CartPole-v1", "Blackjack-v1", "MinAtar/Breakout-v1"])
def test_vectors_tuples_and_images_repeat_exactly_with_the_microscope_on(tmp_path, env):
    if "MinAtar" in env:
        pytest.importorskip("minatar", reason="MinAtar is an extra")
    study = Study(DQN(env, **SHORT), ["RankBased"], seeds=1)
    first, second = run(study, tmp_path / "a"), run(study, tmp_path / "b")
    assert first.table("runs").status.tolist() == ["ok"], first.table("runs").error[0]
    assert {"curves", "staleness", "bias"} <= set(first.names)
    assert "torch" in first.meta["versions"]
    assert_same_tables(first, second)


@pytest.mark.parametrize("shape", [(84, 84, 4), (4, 84, 84), (2, 2, 1)])
def test_images_of_any_layout(shape):
    space = gym.spaces.Box(0, 255, shape, np.uint8)
    assert QNetwork(space, 3, (8,))(np.zeros((2, *shape), np.uint8)).shape == (2, 3)


@pytest.mark.parametrize(
    ("workload", "message"),
    [
        (DQN("Pendulum-v1"), "needs discrete actions"),
        (DQN("CartPol-v1"), "Did you mean: `CartPole`"),
        (DQN(steps=1000), "learning_starts"),
        (DQN(hidden=[10**6, 10**6]), "GiB"),
    ],
)
def test_what_cannot_work_is_refused_before_any_run(workload, message):
    with pytest.raises(ValueError, match=message):
        Study(workload)


@pytest.mark.parametrize("options", [{}, {"max_episode_steps": 5}])
def test_pser_spreads_within_episodes(options):
    workload = DQN(env_options=options, **SHORT)
    assert_pser_spreads_within_episodes(workload, lambda d: d["terminated"] | d["truncated"])
