"""PrioritizedDQN against the real Stable-Baselines3."""

import itertools
import shutil
import sys
from collections import Counter
from unittest import mock

import numpy as np
import pytest

import pertools as pt

sb3 = pytest.importorskip("stable_baselines3", reason="needs the sb3 extra")

import gymnasium as gym  # noqa: E402
import torch  # noqa: E402
from stable_baselines3.common.vec_env import (  # noqa: E402
    DummyVecEnv,
    VecFrameStack,
    VecNormalize,
    VecTransposeImage,
)

from pertools.integrations.sb3 import PrioritizedDQN  # noqa: E402

SMALL = {"policy_kwargs": {"net_arch": [8]}, "buffer_size": 500, "seed": 0, "device": "cpu"}


def cartpole():
    env = gym.make("CartPole-v1", max_episode_steps=14)
    # Rewards that vary enough for VecNormalize to clip some.
    return gym.wrappers.TransformReward(env, lambda _: 99 * env.unwrapped.state[2])


def in_a_dict():
    env = cartpole()
    space = gym.spaces.Dict(state=env.observation_space, side=gym.spaces.Discrete(2))
    return gym.wrappers.TransformObservation(
        env, lambda s: {"state": s, "side": int(s[0] > 0)}, space
    )


def collected(kind=PrioritizedDQN, make=cartpole, n_envs=2, normalized=False, **keywords):
    """A model that has taken 120 random steps and has not trained."""
    envs = DummyVecEnv([make] * n_envs)
    if normalized:
        envs = VecNormalize(
            envs, clip_reward=0.3, norm_obs_keys=["state"] if make is in_a_dict else None
        )
    policy = "MultiInputPolicy" if make is in_a_dict else "MlpPolicy"
    return kind(policy, envs, learning_starts=120, **SMALL | keywords).learn(120)


def parameters(model):
    return torch.nn.utils.parameters_to_vector(model.q_net.parameters()).detach().numpy()


def their_samples(theirs, data):
    """The same transitions, as the library's own buffer gives them."""
    buffer = theirs.replay_buffer
    stored, wanted = (
        o["state"] if isinstance(o, dict) else o for o in (buffer.observations, data["obs"])
    )
    _, rows, envs = (wanted[:, None, None] == stored).all(-1).nonzero()
    with mock.patch("numpy.random.randint", return_value=envs):
        return buffer._get_samples(rows, theirs.get_vec_normalize_env())


@pytest.mark.parametrize(
    "keywords",
    [
        {},
        {"n_envs": 1},
        {"n_steps": 3},
        {"normalized": True},
        {"normalized": True, "n_steps": 4, "gamma": 0.8},
        {"make": in_a_dict, "normalized": True},
        {"replay_buffer_kwargs": {"handle_timeout_termination": False}},
    ],
    ids=lambda keywords: "-".join(keywords) or "plain",
)
def test_with_uniform_its_gradient_step_is_the_librarys_own(keywords):
    # Plain SGD, since Adam's first step keeps little more than each gradient's sign.
    sgd = {"net_arch": [8], "optimizer_class": torch.optim.SGD}
    keywords = keywords | {"policy_kwargs": sgd, "learning_rate": 0.1}
    ours, theirs = collected(scheme=pt.Uniform(), **keywords), collected(sb3.DQN, **keywords)
    before, batch = parameters(ours), ours.buffer.sample(600)
    assert batch.data["terminated"].any()
    assert batch.data["truncated"].any() != ("replay_buffer_kwargs" in keywords)
    samples = their_samples(theirs, batch.data)
    mine = ours.replay_buffer.samples_of(batch.data, ours.get_vec_normalize_env())
    torch.testing.assert_close(mine[:5], samples[:5])
    with mock.patch.object(pt.ReplayBuffer, "sample", return_value=batch):
        ours.train(2, 600)
    with mock.patch.object(theirs.replay_buffer, "sample", return_value=samples):
        theirs.train(2, 600)
    assert np.abs(parameters(ours) - before).max() > 1e-3
    np.testing.assert_allclose(parameters(ours), parameters(theirs), atol=1e-6)


def by_hand(model, data, network):
    """TD errors of one-step items."""
    with torch.no_grad():
        values = network(torch.as_tensor(data["obs"])).numpy()
        best = model.q_net_target(torch.as_tensor(data["next_obs"])).numpy().max(1)
    targets = data["reward"] + model.gamma * best * ~data["terminated"]
    return targets - values[np.arange(len(values)), data["action"][:, 0]]


def huber(errors, bend=1.0):
    return np.where(np.abs(errors) < bend, errors**2 / 2, bend * (np.abs(errors) - bend / 2))


@pytest.mark.parametrize(
    "scheme", [pt.Proportional(beta=1), pt.LAP(kappa=0.3), pt.ReLo()], ids=["per", "lap", "relo"]
)
def test_weights_scale_each_loss_and_priorities_come_from_unweighted_errors(scheme):
    model = collected(scheme=scheme, learning_rate=0.01)
    model.train(5, 64)
    batch = model.buffer.sample(32)
    errors = by_hand(model, batch.data, model.q_net)
    losses = huber(errors, getattr(scheme, "kappa", 1))
    if isinstance(scheme, pt.ReLo):
        errors = losses - huber(by_hand(model, batch.data, model.q_net_target))
    np.testing.assert_allclose(model.td_errors(batch.data), errors, atol=1e-5)
    with mock.patch.object(pt.ReplayBuffer, "sample", return_value=batch):
        model.train(1, 32)
    assert scheme.beta == 0 or batch.weights.min() < 0.7
    loss = model.logger.name_to_value["train/loss"]
    assert loss == pytest.approx(np.mean(batch.weights * losses), rel=1e-5)
    np.testing.assert_allclose(model.buffer.sampler.columns(batch.ids)["error"], errors, atol=1e-5)


@pytest.mark.parametrize(
    "keywords",
    [
        *({"scheme": kind()} for kind in (pt.RankBased, pt.DictPriority, pt.PSER, pt.ERE, pt.CER)),
        {"scheme": pt.CuriousReplay(draw="without_replacement")},
        {"laber": 4},
        {"storage": pt.Frames("obs.state", "next_obs.state")},
    ],
    ids=lambda keywords: repr(*keywords.values()).split("(")[0],
)
def test_it_trains_from_the_first_step_on_dicts_with_n_steps(keywords):
    settings = SMALL | {"learning_starts": 0, "train_freq": 1, "n_steps": 3, "buffer_size": 50}
    model = PrioritizedDQN("MultiInputPolicy", in_a_dict(), **settings, **keywords)
    before = parameters(model)
    model.learn(60)
    assert model.buffer.sampler.steps == model._n_updates > 20
    assert model.replay_buffer.size() == 50
    assert np.isfinite(parameters(model)).all()
    assert (parameters(model) != before).any()


def test_laber_draws_by_the_size_of_the_huber_gradient():
    model = collected(laber=4)
    large, drawn, sample = model.buffer.sample(64), [], pt.LaBER.sample
    errors = np.abs(by_hand(model, large.data, model.q_net))
    assert errors.min() < 1 < 2 < errors.max()
    chances = dict(zip(large.ids, errors.clip(0, 1) / errors.clip(0, 1).sum(), strict=True))

    def spy(laber, n, **keywords):
        drawn.append(sample(laber, n, **keywords))
        return drawn[-1]

    with (
        mock.patch.object(pt.ReplayBuffer, "sample", return_value=large),
        mock.patch.object(pt.LaBER, "sample", spy),
    ):
        model.train(1, 16)
    np.testing.assert_allclose(drawn[0].probabilities, [chances[i] for i in drawn[0].ids], 1e-4)


@pytest.mark.parametrize("name", ["FrozenLake-v1", "images"])
def test_discrete_observations_and_images(name):
    if name == "images":
        env, space = cartpole(), gym.spaces.Box(0, 255, (36, 36, 2), np.uint8)
        env = gym.wrappers.TransformObservation(env, lambda _: space.sample(), space)
        model = PrioritizedDQN("CnnPolicy", env, learning_starts=9, storage=pt.Frames(), **SMALL)
    else:
        model = PrioritizedDQN("MlpPolicy", name, learning_starts=9, **SMALL)
    samples = model.learn(20).replay_buffer.sample(5)
    assert samples.observations.shape == ((5, 2, 36, 36) if name == "images" else (5, 1))
    assert model._n_updates == 3


@pytest.mark.parametrize("normalized", [False, True])
def test_items_on_a_device_give_the_same_run(normalized):
    results = []
    for storage in (None, pt.Device("cpu")):
        model = collected(storage=storage, normalized=normalized, n_steps=3)
        results.append(parameters(model.learn(24, reset_num_timesteps=False)))
    np.testing.assert_allclose(*results, atol=1e-6)


def test_the_microscope_watches_without_changing_the_run():
    recorder, results = pt.Recorder(every=4), []
    for watching in (None, recorder):
        model = collected(recorder=watching)
        if watching:
            recorder.connect(true_errors=model.td_errors)
        results.append(parameters(model.learn(160, reset_num_timesteps=False)))
    np.testing.assert_array_equal(*results)
    assert len(recorder.batches()) == 20
    assert len(recorder.staleness()) >= 5


def test_a_new_call_of_learn_joins_no_episodes():
    model = collected(n_steps=3, make=lambda: gym.make("CartPole-v1"), gamma=1.0)
    model.set_env(DummyVecEnv([lambda: gym.make("CartPole-v1")] * 2))
    items = model.learn(40).buffer.get(model.buffer.ids())
    steps = model.replay_buffer.samples_of(items).rewards[:, 0].numpy()
    # Each push changes the cart's speed by about 0.195, so the parity gives away a reset.
    pushes = (items["next_obs"][:, 1] - items["obs"][:, 1]) / 0.195
    np.testing.assert_allclose((pushes - steps + 1) % 2, 1, atol=0.06)
    assert ((steps < 3) & ~items["terminated"]).sum() >= 2


@pytest.mark.parametrize("n_steps", [1, 3])
@pytest.mark.parametrize(
    "wrap",
    [VecNormalize, lambda envs: VecNormalize(VecFrameStack(envs, 3))],
    ids=["normalized", "stacked"],
)
def test_wrappers_a_reset_and_a_loaded_buffer_leave_episodes_whole_and_apart(
    wrap, n_steps, tmp_path
):
    class Clock(gym.Env):
        """Observes the time, which no reset turns back, and rewards the episode's number."""

        observation_space = gym.spaces.Box(0, 9999, (1,))
        action_space = gym.spaces.Discrete(2)
        time = episode = 0

        def reset(self, seed=None, options=None):
            self.episode = next(numbers)
            return np.float32([self.time]), {}

        def step(self, action):
            self.time += 1
            lengths[self.episode] += 1
            return np.float32([self.time]), self.episode, self.time % 13 == 0, False, {}

    def new_model():
        settings = SMALL | {"n_steps": n_steps, "scheme": pt.PSER(), "learning_starts": 999}
        return PrioritizedDQN("MlpPolicy", wrap(DummyVecEnv([Clock] * 2)), gamma=1, **settings)

    numbers, lengths = itertools.count(1), Counter()
    new_model().learn(60).learn(20).save_replay_buffer(tmp_path / "buffer")
    model = new_model()
    model.load_replay_buffer(tmp_path / "buffer", truncate_last_traj=False)
    model.learn(40).replay_buffer.writer.end_episode()
    rewards = model.buffer.at(slice(None))["reward"]
    expected = [
        episode * min(n_steps, left) for episode, n in lengths.items() for left in range(1, n + 1)
    ]
    assert sorted(rewards if n_steps == 1 else rewards[:, 0].sum(1)) == sorted(expected)
    episodes = (rewards if n_steps == 1 else rewards[:, 0].max(1)).astype(int)
    ids = model.buffer.ids()
    for newest in ids[::5]:
        model.buffer.sampler.set_priorities(ids, np.zeros(len(ids)))
        model.buffer.update([newest], [1.0])
        lifted = model.buffer.sampler.columns()["priority"] > 1e-3
        assert set(episodes[lifted]) == {episodes[ids == newest][0]}


def test_a_saved_model_and_buffer_go_on_as_the_original(tmp_path):
    scheme = pt.RankBased(beta=pt.Linear(0.4, 1, 20))
    model = collected(scheme=scheme, n_steps=3, recorder=pt.Recorder())
    model.train(4, 16)
    model.save(tmp_path / "model")
    model.save_replay_buffer(tmp_path / "buffer")
    loaded = PrioritizedDQN.load(tmp_path / "model", DummyVecEnv([cartpole] * 2), device="cpu")
    assert (loaded.buffer.scheme, loaded.n_steps, len(loaded.buffer)) == (scheme, 3, 0)
    loaded.load_replay_buffer(tmp_path / "buffer", truncate_last_traj=False)
    loaded.set_logger(model.logger)
    for each in (model, loaded):
        each.train(5, 16)
    np.testing.assert_array_equal(parameters(loaded), parameters(model))
    assert loaded.recorder.batches().equals(model.recorder.batches())


def test_a_buffer_loads_into_another_scheme_and_number_of_environments(tmp_path):
    model = collected(n_steps=3)
    model.save(tmp_path / "model")
    model.save_replay_buffer(tmp_path / "buffer")
    envs = DummyVecEnv([cartpole] * 3)
    loaded = PrioritizedDQN.load(tmp_path / "model", envs, scheme=pt.LAP(), recorder=pt.Recorder())
    with pytest.warns(UserWarning, match="recorder stays with the buffer"):
        loaded.load_replay_buffer(tmp_path / "buffer")
    assert (loaded.buffer.scheme, len(loaded.buffer)) == (pt.LAP(), 120)
    loaded.learn(36, reset_num_timesteps=False).replay_buffer.writer.end_episode()
    assert len(loaded.buffer) == 156


@pytest.mark.filterwarnings("ignore:`n_steps=3` is ignored")
@pytest.mark.parametrize("make", [cartpole, in_a_dict])
def test_the_library_can_play_a_saved_model_without_pertools(make, tmp_path):
    scheme = pt.LAP(beta=pt.Linear(0, 1, 9))
    model = collected(make=make, n_steps=3, scheme=scheme, storage=pt.Finite())
    model.save(tmp_path / "model")
    obs = model.buffer.at(slice(None))["obs"]
    ours = [name for name in sys.modules if name.partition(".")[0] == "pertools"]
    with mock.patch.dict(sys.modules, dict.fromkeys(ours)):
        actions = sb3.DQN.load(tmp_path / "model").predict(obs, deterministic=True)[0]
    np.testing.assert_array_equal(actions, model.predict(obs, deterministic=True)[0])


@pytest.mark.parametrize(
    "keywords",
    [
        {},
        {"n_steps": 3},
        {"make": in_a_dict},
        {
            "optimize_memory_usage": True,
            "replay_buffer_kwargs": {"handle_timeout_termination": False},
        },
    ],
    ids=lambda keywords: "-".join(keywords) or "plain",
)
def test_a_model_of_the_parent_class_loads_and_goes_on(keywords, tmp_path):
    theirs = collected(sb3.DQN, **keywords)
    theirs.train(3, 8)
    theirs.save(tmp_path / "model")
    scheme = pt.Proportional(beta=pt.Linear(0.4, 1, 3))
    ours = PrioritizedDQN.load(tmp_path / "model", theirs.get_env(), scheme=scheme)
    np.testing.assert_array_equal(parameters(ours), parameters(theirs))
    assert (ours.n_steps, ours.buffer.sampler.beta) == (theirs.n_steps, 0.4)
    assert ours.learn(16, reset_num_timesteps=False).buffer.sampler.steps == 2


def test_schedules_go_on_without_the_buffer_unless_they_are_new(tmp_path):
    alpha, beta = pt.Linear(1, 0, 10, jumps=10), pt.Linear(0.4, 1, 10)
    model = collected(scheme=pt.Proportional(alpha=alpha, beta=beta))
    model.train(5, 8)
    for _ in range(2):
        model.save(tmp_path / "model")
        model = PrioritizedDQN.load(tmp_path / "model")
        assert (model.buffer.sampler.alpha, model.buffer.sampler.beta) == (0.5, 0.7)
    scheme = pt.Proportional(alpha=alpha, beta=pt.Linear(0.2, 1, 10))
    sampler = PrioritizedDQN.load(tmp_path / "model", scheme=scheme).buffer.sampler
    assert (sampler.alpha, sampler.beta) == (0.5, 0.2)


def test_a_loaded_model_keeps_its_storage(tmp_path):
    collected(storage=pt.Finite()).save(tmp_path / "model")
    envs = DummyVecEnv([lambda: gym.wrappers.TransformReward(cartpole(), lambda _: np.inf)] * 2)
    with pytest.raises(ValueError, match="reward"):
        PrioritizedDQN.load(tmp_path / "model", envs).learn(8)


def test_a_million_image_steps_resume_as_frames(tmp_path):
    space = gym.spaces.Box(0, 255, (4, 84, 84), np.uint8)  # 56 GB, were each stored whole
    env = gym.wrappers.TransformObservation(cartpole(), lambda _: space.low, space)
    settings = SMALL | {"buffer_size": 10**6, "storage": pt.Frames()}
    PrioritizedDQN("MlpPolicy", env, **settings).learn(4).save(tmp_path / "model")
    loaded = PrioritizedDQN.load(tmp_path / "model", env).learn(4)
    assert (loaded.storage, len(loaded.buffer)) == (pt.Frames(), 4)


def test_a_run_on_disk_resumes_in_its_folder(tmp_path):
    model = collected(storage=[pt.Disk(tmp_path / "replay", overwrite=True)], n_steps=3)
    model.train(3, 8)
    model.save(tmp_path / "model")
    loaded = PrioritizedDQN.load(tmp_path / "model", DummyVecEnv([cartpole] * 3))
    assert loaded.predict(np.zeros(4))[0] in (0, 1)
    with pytest.raises(ValueError, match="in use by another buffer"):
        loaded.learn(12)
    before = dict(model.buffer.priorities)
    model.buffer.close()
    assert len(loaded.buffer) == 120
    assert before.items() <= dict(loaded.buffer.priorities).items()
    loaded.learn(12, reset_num_timesteps=False).replay_buffer.writer.end_episode()
    loaded.buffer.close()
    with pt.ReplayBuffer.load(tmp_path / "replay") as buffer:
        assert len(buffer) == 132


@pytest.mark.parametrize("places", [("a", "a"), ("a", "b"), ("a", None), (None, "b")], ids=str)
def test_a_saved_buffer_is_a_copy_that_loads_into_the_models_storage(places, tmp_path):
    saved_from, loaded_to = (place and pt.Disk(tmp_path / place) for place in places)
    model = collected(storage=saved_from, n_steps=3)
    model.train(3, 8)
    model.save(tmp_path / "model")
    model.save_replay_buffer(tmp_path / "buffer")
    expected = model.buffer.sample(16)
    model.learn(40).buffer.close()
    loaded = PrioritizedDQN.load(tmp_path / "model", model.get_env(), storage=loaded_to)
    loaded.load_replay_buffer(tmp_path / "buffer", truncate_last_traj=False)
    np.testing.assert_equal(tuple(loaded.buffer.sample(16)), tuple(expected))
    loaded.replay_buffer.writer.end_episode()
    assert len(loaded.buffer) == 120
    loaded.buffer.close()
    if loaded_to:
        with pt.ReplayBuffer.load(loaded_to.folder) as buffer:
            assert len(buffer) == 120


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"kind": sb3.DQN}, "not the buffer of a PrioritizedDQN"),
        ({"n_steps": 2}, "same n_steps and gamma"),
        ({"make": in_a_dict}, "Observation spaces do not match"),
    ],
)
def test_a_buffer_that_does_not_fit_is_refused(keywords, message, tmp_path):
    collected(**keywords).save_replay_buffer(tmp_path / "buffer")
    model = collected()
    own = model.buffer
    with pytest.raises((ValueError, TypeError), match=message):
        model.load_replay_buffer(tmp_path / "buffer")
    assert model.buffer is own


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"scheme": pt.RankBased}, "with brackets"),
        ({"scheme": pt.RankBased(), "laber": 4}, "first batch is uniform"),
        ({"optimize_memory_usage": True}, "Frames"),
        ({"n_steps": 0}, "n_steps must be at least 1"),
        ({"replay_buffer_class": sb3.common.buffers.ReplayBuffer}, "its own buffer"),
        ({"replay_buffer_class": sb3.HerReplayBuffer}, "achieved_goal"),
        ({"replay_buffer_kwargs": {"alpha": 0.6}}, "alpha"),
    ],
)
def test_settings_that_cannot_work_are_refused(keywords, message):
    with pytest.raises((ValueError, TypeError), match=message):
        PrioritizedDQN("MlpPolicy", "CartPole-v1", **keywords)


def channel_last():
    image = np.arange(36 * 40 * 3).reshape(36, 40, 3).astype(np.uint8)
    space = gym.spaces.Box(0, 255, image.shape, np.uint8)
    env = gym.wrappers.TransformObservation(cartpole(), lambda _: image, space)
    return DummyVecEnv([lambda: env]), image


def test_channel_last_images_are_never_scrambled():
    envs, image = channel_last()
    model = PrioritizedDQN("MlpPolicy", VecNormalize(envs, norm_obs=False), **SMALL)
    with pytest.raises(ValueError, match=r"VecNormalize\(VecTransposeImage"):
        model.learn(4)
    with pytest.raises(ValueError, match=r"shape \(1, 3, 36, 40\), not \(1, 36, 40, 3\)"):
        model.replay_buffer.add(image[None], image[None], np.zeros(1), [0], [False], [{}])
    assert len(model.buffer) == 0
    envs = VecNormalize(VecTransposeImage(envs), norm_obs=False)
    items = PrioritizedDQN("MlpPolicy", envs, **SMALL).learn(20).buffer.at(slice(None))
    for name in ("obs", "next_obs"):
        assert (items[name] == image.transpose(2, 0, 1)).all()


@pytest.mark.parametrize("n_envs", [1, 2])
@pytest.mark.parametrize("done", [False, True])
def test_add_takes_scalars_as_the_parents_buffer_does(n_envs, done):
    samples = []
    for kind in (PrioritizedDQN, sb3.DQN):
        buffer = kind("MlpPolicy", DummyVecEnv([cartpole] * n_envs), **SMALL).replay_buffer
        obs = np.ones((n_envs, 4), np.float32)
        buffer.add(obs, obs * 2, np.ones(n_envs, int), 0.5, done, [{}] * n_envs)
        samples.append(buffer.sample(4)[:5])
    torch.testing.assert_close(*samples)


@pytest.mark.parametrize("source", ["new", "laber", "file", "folder"])
def test_set_random_seed_decides_the_draws_of_a_loaded_model(source, tmp_path):
    storage = pt.Disk(tmp_path / "replay") if source == "folder" else None
    model = collected(seed=None, storage=storage, laber=4 if source == "laber" else None)
    model.save(tmp_path / "model")
    model.save_replay_buffer(tmp_path / "buffer")
    model.buffer.close()
    weights, draws = [], []
    for run, seed in enumerate([7, 7, 8]):
        storage = storage and pt.Disk(shutil.copytree(tmp_path / "replay", tmp_path / str(run)))
        envs = DummyVecEnv([cartpole] * 2)
        loaded = PrioritizedDQN.load(tmp_path / "model", envs, storage=storage)
        loaded.set_random_seed(seed)
        if source == "file":
            loaded.load_replay_buffer(tmp_path / "buffer")
        if source in ("file", "folder"):
            draws.append(loaded.buffer.sample(16).ids.tolist())
        weights.append(parameters(loaded.learn(40, reset_num_timesteps=False)).tolist())
    assert weights[0] == weights[1] != weights[2]
    assert not draws or draws[0] == draws[1] != draws[2]


def test_without_a_seed_the_draws_follow_the_global_one_as_the_parents_do():
    draws = []
    for seed in (7, 7, 8):
        sb3.common.utils.set_random_seed(seed)
        draws.append(collected(seed=None).buffer.sample(16).ids.tolist())
    assert draws[0] == draws[1] != draws[2]


@pytest.mark.filterwarnings("ignore:`n_steps=3` is ignored")
@pytest.mark.parametrize(
    ("kind", "keywords", "own", "given", "expected"),
    [
        ("NStepReplayBuffer", {"n_steps": 5}, 1, {}, 5),
        ("NStepReplayBuffer", {}, 1, {}, 3),
        ("NStepReplayBuffer", {"n_steps": 5}, 1, {"n_steps": 2}, 2),
        ("ReplayBuffer", {}, 3, {}, 1),
    ],
)
def test_a_parents_returns_keep_their_length(kind, keywords, own, given, expected, tmp_path):
    buffer = {"replay_buffer_class": getattr(sb3.common.buffers, kind)}
    theirs = collected(sb3.DQN, n_steps=own, replay_buffer_kwargs=keywords, **buffer)
    theirs.save(tmp_path / "model")
    ours = PrioritizedDQN.load(tmp_path / "model", theirs.get_env(), **given).learn(40)
    discounts = ours.buffer.at(slice(None)).get("discount", np.array([0.99]))
    assert discounts[discounts > 0].min() == pytest.approx(0.99**expected)


def test_a_parent_with_two_discounts_is_refused_until_one_is_chosen(tmp_path):
    kind = sb3.common.buffers.NStepReplayBuffer
    collected(sb3.DQN, gamma=0.9, replay_buffer_class=kind).save(tmp_path / "model")
    with pytest.raises(ValueError, match=r"gamma=0\.9,.* by 0\.99: choose"):
        PrioritizedDQN.load(tmp_path / "model")
    assert PrioritizedDQN.load(tmp_path / "model", gamma=0.9).n_steps == 3


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"buffer_size": 1000}, "capacity of 500, which buffer_size=1000"),
        ({"custom_objects": {"buffer_size": 1000}}, "capacity of 500"),
        ({"n_steps": 2}, "n_step|NStep"),
        ({"n_steps": 1}, "n_step|NStep"),
        ({"gamma": 0.5}, "n_step|NStep"),
    ],
)
def test_settings_that_a_folder_cannot_follow_are_refused(given, message, tmp_path):
    model = collected(storage=pt.Disk(tmp_path / "replay"), n_steps=3)
    model.save(tmp_path / "model")
    model.buffer.close()
    with pytest.raises(ValueError, match=message):
        PrioritizedDQN.load(tmp_path / "model", model.get_env(), **given).learn(4)
    assert len(PrioritizedDQN.load(tmp_path / "model", buffer_size=500).buffer) == 120


def test_a_refusal_leaves_the_folder_that_was_to_be_overwritten(tmp_path):
    disk = pt.Disk(tmp_path / "replay", overwrite=True)
    model = collected(storage=disk)
    model.save_replay_buffer(tmp_path / "buffer")
    (tmp_path / "buffer.pkl").write_bytes((tmp_path / "buffer.pkl").read_bytes()[:-100])
    with pytest.raises(pt.CheckpointError):
        model.load_replay_buffer(tmp_path / "buffer")
    assert len(model.buffer) == 120
    model.buffer.close()
    with pytest.raises(ValueError, match="first batch is uniform"):
        collected(storage=disk, scheme=pt.RankBased(), laber=4)
    assert len(pt.ReplayBuffer.load(disk.folder)) == 120


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_recorder_given_to_load_watches_the_reopened_folder(tmp_path):
    model = collected(storage=pt.Disk(tmp_path / "replay"))
    model.save(tmp_path / "model")
    model.buffer.close()
    recorder = pt.Recorder()
    loaded = PrioritizedDQN.load(tmp_path / "model", model.get_env(), recorder=recorder)
    loaded.learn(16, reset_num_timesteps=False)
    assert len(recorder.batches()) == 2


@pytest.mark.parametrize(
    "keywords", [{"max_replays": 1, "revisit": 0.3}, {"evict": "random", "admit": "reservoir"}]
)
def test_it_learns_while_items_are_spent_or_declined(keywords):
    settings = SMALL | {"buffer_size": 30, "learning_starts": 10, "gradient_steps": 3}
    model = PrioritizedDQN("MlpPolicy", cartpole(), scheme=pt.Proportional(**keywords), **settings)
    buffer = model.learn(80).buffer
    assert buffer.offered == 80 and model._n_updates == buffer.steps > 10
    assert buffer.declined > 10 if "admit" in keywords else len(buffer) < 10
