"""EnvWriter on real Gymnasium environments, against what each sub-environment itself saw."""

import copy
import pickle
from types import SimpleNamespace

import numpy as np
import pytest

import pertools as pt
from tests.writers.naive import assert_holds, items_of

gym = pytest.importorskip("gymnasium", reason="needs the gym extra")
spaces = gym.spaces

every_mode = pytest.mark.parametrize("mode", list(gym.vector.AutoresetMode), ids=lambda m: m.name)
PARTS = {
    "plain": {},
    "n_step": {"n_step": pt.NStep(3, 0.9)},
    "both": {"n_step": pt.NStep(2, 0.9), "sequences": pt.Sequences(5, overlap=2)},
}
every_cut = pytest.mark.parametrize("parts", PARTS.values(), ids=PARTS)


class Diary(gym.Wrapper):
    """Keeps the episodes of one environment, beneath whatever resets it."""

    def __init__(self, env):
        super().__init__(env)
        self.episodes = []

    def reset(self, **keywords):
        self.obs, info = self.env.reset(**keywords)
        self.episodes.append([])
        return self.obs, info

    def step(self, action):
        result = self.env.step(action)
        step = dict(zip(("next_obs", "reward", "terminated", "truncated"), result, strict=False))
        self.episodes[-1].append(step | {"obs": self.obs, "action": action})
        self.obs = result[0]
        return result


def cartpole():
    return Diary(gym.make("CartPole-v1", max_episode_steps=14))


def vector(mode, make=cartpole, **keywords):
    return gym.vector.SyncVectorEnv([make] * 3, autoreset_mode=mode, **keywords)


def start(envs, writer):
    writer.reset(envs.reset(seed=0)[0])
    envs.action_space.seed(0)
    return envs


def play(envs, writer, steps):
    for _ in range(steps):
        action = envs.action_space.sample()
        result = envs.step(action)
        writer.step(action, *result)
        ended = np.asarray(result[2] | result[3])
        if writer.autoreset == "disabled" and ended.any():
            writer.reset(envs.reset(options={"reset_mask": ended})[0], ended)


def episodes_of(envs):
    return [episode for episodes in envs.unwrapped.get_attr("episodes") for episode in episodes]


@every_mode
@every_cut
@pytest.mark.parametrize("copies", [True, False])
def test_no_item_joins_two_episodes(mode, parts, copies):
    envs, buffer = vector(mode, copy=copies), pt.ReplayBuffer(999)
    writer = pt.EnvWriter(buffer, envs, **parts)
    play(start(envs, writer), writer, 45)
    some = np.array([True, False, True])
    writer.reset(envs.reset(options={"reset_mask": some})[0], some)
    play(envs, writer, 45)
    writer.reset(envs.reset()[0])
    steps = items_of(episodes_of(envs))
    assert any(s["terminated"] for s in steps)
    assert any(s["truncated"] and not s["terminated"] for s in steps)
    assert_holds(buffer, items_of(episodes_of(envs), **parts))


@every_cut
@pytest.mark.parametrize("resets_itself", [False, True])
def test_a_single_environment(parts, resets_itself):
    diary, buffer = cartpole(), pt.ReplayBuffer(999)
    env = gym.wrappers.Autoreset(diary) if resets_itself else diary
    writer = pt.EnvWriter(buffer, env, autoreset="next_step" if resets_itself else None, **parts)
    play(start(env, writer), writer, 60)
    writer.reset(env.reset()[0])
    assert_holds(buffer, items_of(diary.episodes, **parts))


def test_environments_in_other_processes_and_infos_as_lists():
    mode, buffer = gym.vector.AutoresetMode.SAME_STEP, pt.ReplayBuffer(999)
    envs = gym.vector.AsyncVectorEnv([cartpole] * 2, autoreset_mode=mode, context="fork")
    envs = gym.wrappers.vector.DictInfoToList(envs)
    writer = pt.EnvWriter(buffer, envs)
    play(start(envs, writer), writer, 40)
    assert_holds(buffer, items_of(episodes_of(envs)))
    envs.close()


def test_a_natively_vectorized_environment():
    envs, buffer = gym.make_vec("CartPole-v1", 4, "vector_entry_point"), pt.ReplayBuffer(999)
    writer = pt.EnvWriter(buffer, envs)
    play(start(envs, writer), writer, 80)
    items = buffer.get(buffer.ids())
    assert items["terminated"].sum() > 4
    assert (items["reward"] == 1).all()  # The step that only resets has a reward of 0.
    moved = items["obs"][:, 0] + 0.02 * items["obs"][:, 1]
    np.testing.assert_allclose(items["next_obs"][:, 0], moved, atol=1e-6)


class Countdown(gym.Env):
    """Shows the time t in every part of a nested observation, and terminates at t = 3."""

    action_space = spaces.Dict(move=spaces.Discrete(2), force=spaces.Box(0, 1, (2,)))
    observation_space = spaces.Dict(
        pair=spaces.Tuple([spaces.Discrete(4), spaces.Box(0, 9, (2, 2), np.uint8)]),
        mission=spaces.Text(9),
    )

    def reset(self, seed=None, options=None):
        self.t = -1
        return self.step(None)[0], {}

    def step(self, action):
        t = self.t = self.t + 1
        obs = {"pair": (t, np.full((2, 2), t, np.uint8)), "mission": f"t{t}"}
        return obs, 1, t == 3, False, {}


@every_mode
def test_nested_observations_with_text(mode):
    envs, buffer = vector(mode, Countdown), pt.ReplayBuffer(99)
    writer = pt.EnvWriter(buffer, envs, pt.NStep(2, 0.5))
    play(start(envs, writer), writer, 1)
    some = np.array([False, True, False])
    writer.reset(envs.reset(options={"reset_mask": some})[0], some)
    play(envs, writer, 11)
    items = buffer.get(buffer.ids()[1:])
    now, later = items["obs"]["pair"][0], items["next_obs"]["pair"][0]
    assert set(now) == {0, 1, 2}
    assert later.tolist() == np.minimum(now + 2, 3).tolist()
    assert (items["next_obs"]["pair"][1] == later[:, None, None]).all()
    assert items["next_obs"]["mission"].tolist() == [f"t{t}" for t in later]
    assert items["action"]["force"].shape == (len(now), 2)


def pictures():
    """Stacks of 4 random frames, which repeat the first frame at an episode's start."""
    env, space = gym.make("CartPole-v1", max_episode_steps=14), spaces.Box(0, 255, (6, 6), np.uint8)
    space.seed(0)
    env = gym.wrappers.TransformObservation(env, lambda _: space.sample(), space)
    return gym.wrappers.FrameStackObservation(env, 4)


@every_mode
@every_cut
def test_shared_frames_and_disk_give_the_same_items_after_the_wrap(mode, parts, tmp_path):
    stored = []
    for storage in (None, [pt.Frames(), pt.Disk(tmp_path / "buffer")]):
        envs, buffer = vector(mode, pictures), pt.ReplayBuffer(20, storage=storage)
        writer = pt.EnvWriter(buffer, envs, **parts)
        play(start(envs, writer), writer, 70)
        assert buffer.sampler.added > 40
        stored.append(buffer.get(buffer.ids()))
    np.testing.assert_equal(*stored)


def test_further_keywords_become_fields():
    buffer = pt.ReplayBuffer(9, pt.Proportional(eps=0))
    writer = pt.EnvWriter(buffer, None, pt.NStep(2, 1), num_envs=1, autoreset="disabled")
    writer.reset([0])
    for t in range(2):
        writer.step(
            [0], [t + 1], [1], [False], [False], errors=[t + 7], goal=[t], next_goal=[t + 1]
        )
    items = buffer.get(buffer.ids())
    assert (items["goal"].tolist(), items["next_goal"].tolist()) == ([0], [2])
    assert items["reward"].dtype == items["discount"].dtype == np.float32
    assert buffer.sampler.columns()["priority"].tolist() == [7]


@every_mode
@every_cut
@pytest.mark.parametrize("way", ["load", "load_and_build", "pickle", "deepcopy"])
def test_a_restored_run_goes_on_as_if_it_had_never_stopped(mode, parts, way, tmp_path):
    def learn(envs, writer, steps):
        for _ in range(steps):
            play(envs, writer, 1)
            if len(writer.buffer):
                batch = writer.buffer.sample(4)
                writer.buffer.update(batch.ids, batch.data["obs"].reshape(4, -1)[:, 0] * 99)
                yield batch, writer.buffer.sampler.columns()

    envs = vector(mode)
    writer = pt.EnvWriter(pt.ReplayBuffer(30, pt.PSER(), seed=0), envs, **parts)
    # The time limit strikes at this step, so an autoreset is pending too.
    list(learn(start(envs, writer), writer, 14))
    twins = vector(mode)
    twins.__dict__.update(copy.deepcopy(envs.__dict__))
    if way.startswith("load"):
        writer.buffer.save(tmp_path / "buffer")
        buffer = pt.ReplayBuffer.load(tmp_path / "buffer")
        built = way == "load_and_build"
        restored = pt.EnvWriter(buffer, twins, **parts) if built else buffer.writers["EnvWriter"]
    else:
        restored = pickle.loads(pickle.dumps(writer)) if way == "pickle" else copy.deepcopy(writer)
    np.testing.assert_equal(list(learn(twins, restored, 20)), list(learn(envs, writer, 20)))
    np.testing.assert_equal(restored.pending(), writer.pending())


def test_mistakes_are_named_and_change_nothing():
    envs, buffer = vector("SameStep"), pt.ReplayBuffer(999)
    writer, action = pt.EnvWriter(buffer, envs, pt.NStep(3, 0.9)), np.zeros(3, int)
    first = envs.reset(seed=0)
    result = envs.step(action)
    with pytest.raises(ValueError, match=r"call writer.reset\(obs\)"):
        writer.step(action, *result)
    with pytest.raises(ValueError, match="first reset must be of all"):
        writer.reset(first[0], [True, False, True])
    writer.reset(first)
    with pytest.raises(ValueError, match="without its info"):
        writer.step(action, *result)
    writer.reset(first[0])
    while not result[2].any():
        writer.step(action, *result)
        result = envs.step(action)
    with pytest.raises(ValueError, match="pass the info"):
        writer.step(action, *result[:4])
    with pytest.raises(ValueError, match="cannot follow"):
        writer.reset(first[0][:2])
    writer.step(action, *result)
    writer.reset(envs.reset()[0])
    assert_holds(buffer, items_of(episodes_of(envs), pt.NStep(3, 0.9)))


def test_a_forgotten_reset_is_caught():
    writer = pt.EnvWriter(pt.ReplayBuffer(9), cartpole())
    writer.reset(0)
    writer.step(0, 1, 1.0, True, False)
    with pytest.raises(ValueError, match="has ended: reset it"):
        writer.step(0, 1, 1.0, False, False)


def test_each_vector_environment_keeps_its_own_mode():
    several = [vector(mode) for mode in ("NextStep", "SameStep", "Disabled")]
    modes = [pt.EnvWriter(pt.ReplayBuffer(9), envs).autoreset for envs in several]
    assert modes == ["next_step", "same_step", "disabled"]


def test_a_mode_is_never_guessed():
    silent = SimpleNamespace(num_envs=2, step=None)
    with pytest.raises(ValueError, match="does not say how it resets"):
        pt.EnvWriter(pt.ReplayBuffer(9), silent)
    with pytest.raises(ValueError, match="did you mean 'next_step'"):
        pt.EnvWriter(pt.ReplayBuffer(9), silent, autoreset="next")
    with pytest.raises(TypeError, match="env must be an environment"):
        pt.EnvWriter(pt.ReplayBuffer(9), pt.NStep(3, 0.9))
