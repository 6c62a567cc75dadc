"""Stable-Baselines3's arguments for hindsight replay, served by our view."""

from unittest import mock

import numpy as np
import pytest

import pertools as pt

sb3 = pytest.importorskip("stable_baselines3", reason="needs the sb3 extra")

from stable_baselines3.common.envs import BitFlippingEnv  # noqa: E402
from stable_baselines3.common.vec_env import DummyVecEnv  # noqa: E402
from stable_baselines3.her import GoalSelectionStrategy  # noqa: E402

from pertools.integrations.sb3 import PrioritizedDQN, PrioritizedSAC, PrioritizedTD3  # noqa: E402

BITS, EPISODE = 24, 4


def envs_for(kind):
    continuous = not issubclass(kind, sb3.DQN)
    return DummyVecEnv([lambda: BitFlippingEnv(BITS, continuous, max_steps=EPISODE)] * 2)


def collected(kind=PrioritizedSAC, her=None, **keywords):
    """A model with four episodes from each of two environments, which has not trained."""
    settings = {"replay_buffer_class": sb3.HerReplayBuffer, "replay_buffer_kwargs": her}
    settings |= {"policy_kwargs": {"net_arch": [8]}, "batch_size": 8, "seed": 0} | keywords
    model = kind("MultiInputPolicy", envs_for(kind), buffer_size=99, learning_starts=32, **settings)
    return model.learn(32)


def outcomes(model, n=4000):
    """How often each (state, goal, reward) is drawn. No state is met twice."""
    samples = model.replay_buffer.sample(n)
    obs = samples.observations
    assert obs["desired_goal"].equal(samples.next_observations["desired_goal"])
    rows = np.hstack([obs["observation"], obs["desired_goal"], samples.rewards, samples.dones])
    found, counts = np.unique(rows, axis=0, return_counts=True)
    return dict(zip(map(tuple, found), counts / n, strict=True))


@pytest.mark.parametrize(
    "her",
    [
        {},
        {"goal_selection_strategy": "Episode", "n_sampled_goal": 1},
        {"goal_selection_strategy": GoalSelectionStrategy.FINAL, "copy_info_dict": False},
    ],
    ids=["future", "episode", "final"],
)
def test_it_draws_what_the_librarys_hindsight_buffer_draws(her):
    ours = outcomes(collected(her=dict(her), scheme=pt.Uniform()))
    theirs = outcomes(collected(sb3.SAC, her=dict(her)))
    assert ours.keys() == theirs.keys()
    assert sum(abs(ours[row] - theirs[row]) for row in ours) / 2 < 0.13
    for drawn in (ours, theirs):
        kept = sum(share for row, share in drawn.items() if all(row[BITS : 2 * BITS]))
        assert kept == pytest.approx(1 / (her.get("n_sampled_goal", 4) + 1), abs=0.03)


@pytest.mark.parametrize("kind", [PrioritizedDQN, PrioritizedSAC, PrioritizedTD3])
def test_it_trains_on_relabelled_steps_and_resumes(kind, tmp_path):
    model = collected(kind, recorder=pt.Recorder())
    model.save(tmp_path / "model")
    model.save_replay_buffer(tmp_path / "buffer")
    assert kind.load(tmp_path / "model").predict(model.get_env().reset())[0].shape[0] == 2
    envs = envs_for(kind)
    loaded = kind.load(tmp_path / "model", envs)
    loaded.load_replay_buffer(tmp_path / "buffer")
    with mock.patch.object(envs, "env_method", wraps=envs.env_method) as asked:
        loaded.learn(16, reset_num_timesteps=False)
    assert asked.call_count == loaded._n_updates >= 2
    assert loaded.buffer.snapshot().priority.nunique() > 5


def test_a_hindsight_model_of_the_parent_class_goes_on_with_hindsight(tmp_path):
    theirs = collected(sb3.SAC, her={"n_sampled_goal": 1})
    theirs.save(tmp_path / "model")
    ours = PrioritizedSAC.load(tmp_path / "model", theirs.get_env()).learn(32)
    batch = ours.buffer.sample(2000, view=ours.replay_buffer.view)
    assert batch.data["relabelled"].mean() == pytest.approx(0.5, abs=0.05)


def test_a_buffer_that_knows_no_episodes_is_refused(tmp_path):
    plain = collected(replay_buffer_class=None, storage=pt.Disk(tmp_path / "replay"))
    plain.save_replay_buffer(tmp_path / "buffer")
    plain.save(tmp_path / "model")
    plain.buffer.close()
    with pytest.raises(ValueError, match="saved without hindsight"):
        collected().load_replay_buffer(tmp_path / "buffer")
    hindsight = {"replay_buffer_class": sb3.HerReplayBuffer}
    with pytest.raises(ValueError, match="saved without hindsight"):
        PrioritizedSAC.load(tmp_path / "model", plain.get_env(), **hindsight).learn(2)


def test_no_goal_comes_from_beyond_the_reset_of_a_new_learn():
    model = collected(her={"goal_selection_strategy": "final"}, scheme=pt.Uniform())
    model.learn(4).learn(4)  # Each leaves two episodes of two steps.
    data = model.buffer.sample(3000, view=model.replay_buffer.view).data
    last = model.buffer.at(slice(None))["next_obs"]["achieved_goal"]
    ends = [env + 2 * step for step in (3, 7, 11, 15, 17, 19) for env in (0, 1)]
    goals = data["obs"]["desired_goal"][data["relabelled"]]
    assert set(map(tuple, goals)) == set(map(tuple, last[ends]))


@pytest.mark.parametrize(
    ("keywords", "named"),
    [
        ({"her": {"copy_info_dict": True}}, "copy_info_dict"),
        ({"her": {"goal_selection_strategy": "last"}}, "goal_selection_strategy"),
        ({"her": {"n_sampled_goal": -1}}, "n_sampled_goal"),
        ({"n_steps": 3}, "n_steps"),
        ({"laber": 4}, "laber"),
        ({"her": {"n_sampled_goal": 4}, "replay_buffer_class": None}, "n_sampled_goal"),
    ],
)
def test_what_cannot_work_is_refused_by_name(keywords, named):
    with pytest.raises(ValueError, match=named):
        collected(**keywords)


def test_compute_reward_gets_arrays_from_a_device():
    model = collected(storage=pt.Device("cpu"))
    with mock.patch.object(
        BitFlippingEnv, "compute_reward", autospec=True, side_effect=BitFlippingEnv.compute_reward
    ) as spy:
        found = outcomes(model, 64)
    assert [type(goal) for goal in spy.call_args.args[1:3]] == [np.ndarray] * 2
    assert found == outcomes(collected(), 64)
