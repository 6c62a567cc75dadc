"""PrioritizedSAC, TD3 and DDPG against the real Stable-Baselines3."""

import copy
from unittest import mock

import numpy as np
import pytest

import pertools as pt

sb3 = pytest.importorskip("stable_baselines3", reason="needs the sb3 extra")

import gymnasium as gym  # noqa: E402
import torch  # noqa: E402
from stable_baselines3.common.noise import NormalActionNoise  # noqa: E402
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize  # noqa: E402

from pertools.integrations.sb3 import PrioritizedDDPG, PrioritizedSAC, PrioritizedTD3  # noqa: E402
from tests.integrations.test_sb3 import huber, their_samples  # noqa: E402

PARENTS = {PrioritizedSAC: sb3.SAC, PrioritizedTD3: sb3.TD3, PrioritizedDDPG: sb3.DDPG}
each_algorithm = pytest.mark.parametrize("kind", PARENTS)


class Falling(gym.Wrapper):
    """Pendulum, with episodes that end in both ways."""

    def __init__(self):
        super().__init__(gym.make("Pendulum-v1", max_episode_steps=9))

    def step(self, action):
        obs, reward, _, truncated, info = super().step(action)
        return obs, reward, bool(abs(obs[2]) > 3), truncated, info


def in_a_dict():
    env = Falling()
    space = gym.spaces.Dict(state=env.observation_space)
    return gym.wrappers.TransformObservation(env, lambda state: {"state": state}, space)


def collected(kind, make=Falling, normalized=False, **keywords):
    """A model that has taken 80 random steps in two environments and has not trained."""
    envs = DummyVecEnv([make] * 2)
    # Plain SGD, since Adam's first step keeps little more than each gradient's sign.
    network = {"net_arch": [8], "optimizer_class": torch.optim.SGD}
    settings = {"learning_starts": 80, "buffer_size": 200, "learning_rate": 0.02, "batch_size": 8}
    policy = "MultiInputPolicy" if make is in_a_dict else "MlpPolicy"
    envs = VecNormalize(envs, clip_reward=0.3) if normalized else envs
    settings |= {"policy_kwargs": network, "seed": 0, "device": "cpu"} | keywords
    return kind(policy, envs, **settings).learn(80)


def parameters(network):
    return torch.nn.utils.parameters_to_vector(network.parameters()).detach().numpy()


def train_on(model, batch, steps=1):
    torch.manual_seed(1)
    with mock.patch.object(pt.ReplayBuffer, "sample", return_value=batch):
        model.train(steps, len(batch.ids))
    return model.logger.name_to_value


@pytest.mark.parametrize(
    ("kind", "keywords"),
    [
        *((kind, {}) for kind in PARENTS),
        *((kind, {"n_steps": 3, "normalized": True}) for kind in PARENTS),
        (PrioritizedSAC, {"make": in_a_dict, "ent_coef": 0.1, "target_update_interval": 2}),
        (PrioritizedSAC, {"use_sde": True}),
        (PrioritizedTD3, {"make": in_a_dict, "action_noise": NormalActionNoise([0], [1], float)}),
    ],
    ids=lambda value: "-".join(value) if isinstance(value, dict) else None,
)
def test_with_uniform_its_gradient_steps_are_the_parents(kind, keywords):
    ours = collected(kind, scheme=pt.Uniform(), **keywords)
    theirs = collected(PARENTS[kind], **keywords)
    before, batch = copy.deepcopy(ours.actor.state_dict()), ours.buffer.sample(300)
    assert batch.data["terminated"].any()
    assert batch.data["truncated"].any()
    logged = train_on(ours, batch, steps=3)
    samples = their_samples(theirs, batch.data)
    torch.manual_seed(1)
    with mock.patch.object(theirs.replay_buffer, "sample", return_value=samples):
        theirs.train(3, 300)
    assert max((v - before[k]).abs().max() for k, v in ours.actor.state_dict().items()) > 1e-4
    np.testing.assert_allclose(parameters(ours.policy), parameters(theirs.policy), atol=2e-6)
    assert logged == pytest.approx(theirs.logger.name_to_value | {"train/weight_mean": 1}, 1e-4)


@torch.no_grad()
def by_hand(model, data, critics):
    """Each critic's TD errors, with the random numbers that a step would draw after seed 1."""
    obs, action, later = (torch.as_tensor(data[name]) for name in ("obs", "action", "next_obs"))
    torch.manual_seed(1)
    if isinstance(model, sb3.SAC):
        model.actor.action_log_prob(obs)
        next_action, log_prob = model.actor.action_log_prob(later)
        bonus = -(model.log_ent_coef.exp() * log_prob).numpy()
    else:
        clip = model.target_noise_clip
        noise = (model.target_policy_noise * torch.randn(action.shape)).clamp(-clip, clip)
        next_action, bonus = (model.actor_target(later) + noise).clamp(-1, 1), 0
    value = np.hstack(model.critic_target(later, next_action)).min(1) + bonus
    targets = data["reward"] + model.gamma * value * ~data["terminated"]
    return targets[:, None] - np.hstack(critics(obs, action))


@each_algorithm
@pytest.mark.parametrize(
    "scheme", [pt.Proportional(beta=1), pt.LAP(kappa=2), pt.ReLo()], ids=["per", "lap", "relo"]
)
def test_the_critics_loss_and_the_errors_are_those_written_out_by_hand(kind, scheme):
    def losses(errors):
        if isinstance(scheme, pt.LAP):
            return huber(errors, 2)
        return errors**2 / 2 if kind is PrioritizedSAC else errors**2

    model = collected(kind, scheme=scheme, learning_rate=0.005)
    model.train(6, 64)
    batch = model.buffer.sample(32)
    errors = by_hand(model, batch.data, model.critic)
    largest = [max(row, key=abs) for row in errors]
    if isinstance(scheme, pt.ReLo):
        largest = (losses(errors) - losses(by_hand(model, batch.data, model.critic_target))).max(1)
    assert scheme.beta == 0 or batch.weights.min() < 0.7
    expected = np.mean(batch.weights * losses(errors).sum(1))
    assert train_on(model, batch)["train/critic_loss"] == pytest.approx(expected, rel=1e-5)
    # Of an item that was drawn twice, the later error stands.
    last = dict(zip(batch.ids, largest, strict=True))
    stored = model.buffer.sampler.columns(list(last))["error"]
    np.testing.assert_allclose(stored, list(last.values()), atol=1e-4)


@each_algorithm
@pytest.mark.parametrize("weight_actor", [False, True])
def test_the_actors_loss_is_weighted_only_on_request(kind, weight_actor):
    model = collected(kind, weight_actor=weight_actor, learning_rate=0)
    model.policy_delay = 1
    batch = model.buffer.sample(32)._replace(weights=np.linspace(0, 1, 32, dtype="f4"))
    obs = torch.as_tensor(batch.data["obs"])
    torch.manual_seed(1)
    with torch.no_grad():
        if kind is PrioritizedSAC:
            action, log_prob = model.actor.action_log_prob(obs)
            losses = log_prob.numpy() - np.hstack(model.critic(obs, action)).min(1)
        else:
            losses = -model.critic(obs, model.actor(obs))[0][:, 0].numpy()
    expected = np.mean(losses * batch.weights if weight_actor else losses)
    assert train_on(model, batch)["train/actor_loss"] == pytest.approx(expected, rel=1e-5)


@each_algorithm
def test_the_microscope_watches_without_changing_the_run(kind):
    recorder, results = pt.Recorder(every=2), []
    for watching in (None, recorder):
        model = collected(kind, recorder=watching, make=in_a_dict, n_steps=3)
        if watching:
            recorder.connect(true_errors=model.td_errors)
        results.append(parameters(model.learn(16, reset_num_timesteps=False).policy))
    np.testing.assert_array_equal(*results)
    assert len(recorder.staleness()) >= 3


@each_algorithm
def test_a_saved_model_and_buffer_go_on_as_the_original(kind, tmp_path):
    scheme = pt.RankBased(beta=pt.Linear(0.4, 1, 20))
    model = collected(kind, scheme=scheme, n_steps=3, weight_actor=True)
    model.train(3, 16)
    model.save(tmp_path / "model")
    model.save_replay_buffer(tmp_path / "buffer")
    loaded = kind.load(tmp_path / "model", DummyVecEnv([Falling] * 2), device="cpu")
    loaded.load_replay_buffer(tmp_path / "buffer", truncate_last_traj=False)
    loaded.set_logger(model.logger)
    for each in (model, loaded):
        torch.manual_seed(0)
        each.train(3, 16)
    np.testing.assert_array_equal(parameters(loaded.policy), parameters(model.policy))


@each_algorithm
def test_each_class_and_its_parent_load_the_others_models(kind, tmp_path):
    for saver, loader in [(kind, PARENTS[kind]), (PARENTS[kind], kind)]:
        model = collected(saver, n_steps=2)
        model.save(tmp_path / "model")
        loaded = loader.load(tmp_path / "model", model.get_env())
        np.testing.assert_array_equal(parameters(loaded.policy), parameters(model.policy))
        assert loaded.learn(8, reset_num_timesteps=False)._n_updates >= 3


def test_laber_draws_for_an_actor_critic_too():
    model = collected(PrioritizedSAC, laber=4)
    model.train(2, 8)
    assert model.buffer.snapshot().replays.sum() == 2 * 4 * 8
    assert model.logger.name_to_value["train/weight_mean"] != 1
