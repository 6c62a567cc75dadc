"""EnvWriter on real Gymnasium environments, against what each sub-environment itself saw."""

import copy
import itertools
import pickle
from types import SimpleNamespace

import numpy as np
import pytest

import pertools as pt
from tests.writers.naive import assert_holds, items_of, stored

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
    results = []
    for storage in (None, [pt.Frames(), pt.Disk(tmp_path / "buffer")]):
        envs, buffer = vector(mode, pictures), pt.ReplayBuffer(20, storage=storage)
        writer = pt.EnvWriter(buffer, envs, **parts)
        play(start(envs, writer), writer, 70)
        assert buffer.sampler.added > 40
        results.append(stored(buffer))
    np.testing.assert_equal(*results)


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
    obs = envs.reset()[0]
    np.testing.assert_equal(restored.reset(obs), writer.reset(obs))
    np.testing.assert_equal(stored(restored.buffer), stored(writer.buffer))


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


def test_a_graph_stays_a_graph(tmp_path):
    nx = pytest.importorskip("networkx", reason="needs networkx")
    for storage in (pt.Objects("obs", "next_obs"), None):
        graph, buffer = nx.path_graph(3), pt.ReplayBuffer(9, storage=storage)
        writer = pt.EnvWriter(buffer, None, pt.NStep(2, 0.5), autoreset="disabled")
        writer.reset(graph)
        for t in range(3):
            graph.add_edge(0, t + 3)  # in place, as an environment would
            writer.buffer.save(tmp_path / "buffer")
            writer = pt.ReplayBuffer.load(tmp_path / "buffer", allow_pickle=True).writers[
                writer.name
            ]
            writer.step(0, graph, 1.0, False, False)
        items = writer.buffer.at(slice(None))
        assert [graph.number_of_edges() for graph in items["obs"]] == [2, 3]
        assert [graph.number_of_edges() for graph in items["next_obs"]] == [4, 5]


def test_observations_that_change_length_need_objects():
    for storage in (pt.Objects("obs", "next_obs"), None):
        writer = pt.EnvWriter(pt.ReplayBuffer(9, storage=storage), autoreset="disabled")
        writer.reset(np.ones(3))
        if storage is None:
            with pytest.raises(ValueError, match=r"Objects\('obs', 'next_obs'\)"):
                writer.step(0, np.ones(4), 1.0, False, False)
        else:
            writer.step(0, np.ones(4), 1.0, False, False)
            writer.reset([1, 2])
            writer.step(0, [], 1.0, False, False)
            items = writer.buffer.at(slice(None))
            assert [*map(len, items["obs"]), *map(len, items["next_obs"])] == [3, 2, 4, 0]


class Sampled(gym.Env):
    """Observes and acts in any space, and numbers its steps by the reward."""

    def __init__(self, space, rewards):
        self.observation_space, self.action_space = copy.deepcopy(space), copy.deepcopy(space)
        self.rewards = rewards

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(int(self.np_random.integers(999)))
        return self.observation_space.sample(), {}

    def step(self, action):
        ended = self.np_random.random() < 0.3
        return self.observation_space.sample(), next(self.rewards), ended, False, {}


BOX = spaces.Box(0, 1, (3,))
CHANGING = {
    "graph": spaces.Graph(BOX, spaces.Discrete(3)),
    "sequence": spaces.Sequence(BOX),
    "stack": spaces.Sequence(BOX, stack=True),
    "one_of": spaces.OneOf([BOX, spaces.Discrete(3)]),
    "dict": spaces.Dict(fixed=BOX, cards=spaces.Sequence(spaces.Discrete(9))),
    "tuple": spaces.Tuple([BOX, spaces.Sequence(BOX), BOX]),  # as many parts as environments
}


@pytest.mark.parametrize("mode", [None, *gym.vector.AutoresetMode], ids=str)
@pytest.mark.parametrize("space", CHANGING.values(), ids=CHANGING)
def test_spaces_of_changing_shape_are_stored_as_objects(space, mode):
    rewards = itertools.count()

    def make():
        return Diary(Sampled(space, rewards))

    envs = vector(mode, make) if mode else make()
    buffer = pt.ReplayBuffer(99, storage=pt.Objects("obs", "action", "next_obs"))
    writer = pt.EnvWriter(buffer, envs)
    play(start(envs, writer), writer, 6)
    writer = copy.deepcopy(writer)
    play(envs, writer, 6)
    steps = items_of(episodes_of(envs) if mode else envs.episodes)
    items = writer.buffer.at(slice(None))
    assert items["reward"].tolist() == list(range(len(steps)))
    for step in steps:
        for key in ("obs", "action", "next_obs"):
            np.testing.assert_equal(items[key][step["reward"]], step[key])


@pytest.mark.parametrize("as_view", [False, True])
@pytest.mark.parametrize(
    ("end_flags", "next_obs"), [(None, [2, 3, 4, 4]), ({"done": "done"}, [1, 3, 4, 4])]
)
def test_extra_fields_are_markers_only_if_they_are_named(end_flags, next_obs, as_view):
    buffer, part = pt.ReplayBuffer(9, episodes=pt.Episodes(), end_flags=end_flags), pt.NStep(2, 1)
    writer = pt.EnvWriter(buffer, None, None if as_view else part, autoreset="next_step")
    writer.reset(0)
    for t in range(4):
        extra = {"done": t == 0, "terminal": True, "masks": 0, "episode": t, "dones": [True] * 2}
        writer.step(0, t + 1, 1.0, False, False, **extra)
    writer.reset(0)
    items = buffer.get(buffer.ids(), view=part if as_view else None)
    assert items["next_obs"].tolist() == next_obs
    assert items["discount"].tolist() == [1] * 4


def test_a_final_observation_that_the_info_lacks_is_named():
    """Isaac Lab resets within the step, and reports it only with `compute_final_obs`."""
    writer = pt.EnvWriter(pt.ReplayBuffer(9), num_envs=2, autoreset="same_step")
    writer.reset({"policy": np.zeros((2, 1))})
    result = [0, 0], {"policy": np.ones((2, 1))}, [1, 1], [False, True], [False, False]
    with pytest.raises(ValueError, match="final observation is missing from the info"):
        writer.step(*result, {"log": {}})
    writer.step(*result, {"final_obs": {"policy": np.full((2, 1), 7.0)}})
    assert stored(writer.buffer)["next_obs"]["policy"].tolist() == [[1], [7]]


@every_mode
@every_cut
@pytest.mark.parametrize("is_terminal", [True, False])
@pytest.mark.parametrize("mended", [True, False])
def test_a_refused_step_is_given_again_or_cuts_the_episodes(mode, parts, is_terminal, mended):
    envs, buffer = vector(mode), pt.ReplayBuffer(999, storage=pt.Finite())
    writer = pt.EnvWriter(buffer, envs, **parts)
    play(start(envs, writer), writer, 3)
    while True:
        action, before = envs.action_space.sample(), len(items_of(episodes_of(envs)))
        obs, reward, terminated, truncated, info = envs.step(action)
        if terminated.any() == is_terminal:
            break
        writer.step(action, obs, reward, terminated, truncated, info)
    assert len(items_of(episodes_of(envs))) == before + 3
    with pytest.raises(ValueError, match="finite"):
        writer.step(action, obs, reward * np.nan, terminated, truncated, info)
    if mended:
        writer.step(action, obs, reward, terminated, truncated, info)
    else:
        for episodes in envs.get_attr("episodes"):
            (episodes[-1] or episodes[-2]).pop()
            episodes.append([])
    ended = terminated | truncated
    if writer.autoreset == "disabled" and ended.any():
        writer.reset(envs.reset(options={"reset_mask": ended})[0], ended)
    play(envs, writer, 20)
    writer.reset(envs.reset()[0])
    assert_holds(buffer, items_of(episodes_of(envs), **parts))


def test_a_mended_last_step_is_not_taken_for_the_reset():
    writer = pt.EnvWriter(pt.ReplayBuffer(9, storage=pt.Finite()), autoreset="next_step")
    writer.reset(0.0)
    with pytest.raises(ValueError, match="finite"):
        writer.step(0, np.nan, 1.0, True, False)
    writer.step(0, 1.0, 1.0, True, False)
    writer.step(0, 10.0, 0.0, False, False)
    writer.step(0, 11.0, 1.0, False, False)
    items = stored(writer.buffer)
    assert (items["obs"].tolist(), items["next_obs"].tolist()) == ([0, 10], [1, 11])


def test_a_step_that_could_be_the_refused_one_or_the_next_is_refused_too():
    writer = pt.EnvWriter(pt.ReplayBuffer(9, storage=pt.Finite()), autoreset="disabled")
    writer.reset(0)
    with pytest.raises(ValueError, match="finite"):
        writer.step(0, 1, np.nan, False, False)
    with pytest.raises(ValueError, match="could be that step or the next"):
        writer.step(1, 1, 1.0, False, False)
    writer.step(0, 2, 1.0, False, False)
    items = stored(writer.buffer)
    assert (items["obs"].tolist(), items["next_obs"].tolist()) == ([1], [2])


@every_mode
def test_a_run_that_resumes_with_fresh_environments_joins_no_episodes(mode, tmp_path):
    old, new, part = vector(mode), vector(mode), pt.NStep(3, 0.9)
    writer = pt.EnvWriter(pt.ReplayBuffer(999), old, part)
    play(start(old, writer), writer, 5)
    writer.buffer.save(tmp_path / "buffer")
    writer = pt.EnvWriter(pt.ReplayBuffer.load(tmp_path / "buffer"), new, part)
    writer.reset(new.reset(seed=9)[0])
    play(new, writer, 5)
    writer.reset(new.reset()[0])
    assert_holds(writer.buffer, items_of(episodes_of(old) + episodes_of(new), part))


class Pool:
    """Steps a few of its environments at a time, as ale-py and EnvPool do when asynchronous."""

    num_envs, batch_size = 5, 2

    def __init__(self, mode):
        self.autoreset_mode, self.rng = mode, np.random.default_rng(0)
        self.diaries = [cartpole() for _ in range(self.num_envs)]

    def reset(self):
        first = [env.reset(seed=int(self.rng.integers(999)))[0] for env in self.diaries]
        self.ready = {i: (obs, 0.0, False, False, obs) for i, obs in enumerate(first)}
        self.sent, self.over = {}, set()
        return self.receive()[::4]

    def step(self, actions):
        self.sent |= dict(zip(self.ids.tolist(), actions, strict=True))
        return self.receive()

    def receive(self):
        self.ids = self.rng.permutation(self.num_envs)[: self.batch_size]
        results = [self.ready.pop(i, None) or self.run(i) for i in self.ids.tolist()]
        *result, final = map(np.array, zip(*results, strict=True))
        return *result, {"env_id": self.ids, "final_obs": final}

    def run(self, i):
        if i in self.over:
            self.over.remove(i)
            return (obs := self.diaries[i].reset()[0]), 0.0, False, False, obs
        obs, *rest = self.diaries[i].step(self.sent[i])[:4]
        if any(rest[1:]) and self.autoreset_mode == "same_step":
            return self.diaries[i].reset()[0], *rest, obs
        self.over |= {i} if any(rest[1:]) else set()
        return obs, *rest, obs


@every_cut
@pytest.mark.parametrize("mode", ["next_step", "same_step"])
def test_rows_that_are_named_by_env_id_go_to_their_own_environments(mode, parts):
    pool = Pool(mode)
    writer = pt.EnvWriter(pt.ReplayBuffer(999), pool, **parts)
    for steps in (60, 30, 0):
        obs, info = pool.reset()
        writer = copy.deepcopy(writer)
        writer.reset(obs, info=info)
        for _ in range(steps):
            action = pool.rng.integers(2, size=2)
            writer.step(action, *pool.step(action))
    episodes = [episode for diary in pool.diaries for episode in diary.episodes]
    assert_holds(writer.buffer, items_of(episodes, **parts))


def test_rows_of_unknown_environments_are_refused():
    pool, buffer, action = Pool("next_step"), pt.ReplayBuffer(9), np.zeros(2, int)
    with pytest.raises(ValueError, match="num_envs counts all 5"):
        pt.EnvWriter(buffer, pool, num_envs=2)
    for writer in (
        pt.EnvWriter(buffer, pool),
        pt.EnvWriter(buffer, num_envs=2, autoreset="next_step"),
    ):
        writer.reset(pool.reset()[0])
        with pytest.raises(ValueError, match="env_id"):
            writer.step(action, *pool.step(action))
    assert len(buffer) == 0


@every_mode
@pytest.mark.parametrize("across", [False, True])
def test_views_follow_each_environments_own_steps(mode, across):
    envs, buffer = vector(mode), pt.ReplayBuffer(999, episodes=pt.Episodes(across=across))
    writer, part = pt.EnvWriter(buffer, envs), pt.NStep(3, 0.9)
    play(start(envs, writer), writer, 20)
    some = np.array([True, False, True])
    writer.reset(envs.reset(options={"reset_mask": some})[0], some)
    play(envs, writer, 20)
    viewed = pt.ReplayBuffer(999)
    viewed.extend(buffer.get(buffer.ids(), view=part))
    assert_holds(viewed, items_of(episodes_of(envs), part))
    windows = buffer.get(buffer.ids()[:3], view=pt.Window(50))
    for env, episodes in enumerate(envs.get_attr("episodes")):
        steps = items_of(episodes if across else episodes[:1])
        np.testing.assert_equal(
            windows["obs"][env][windows["mask"][env]], [s["obs"] for s in steps]
        )
