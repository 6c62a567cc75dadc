"""Ordinary Gymnasium loops are not refused, and their steps end up in their own episodes."""

import numpy as np
import pytest

import pertools as pt
from tests.writers.naive import assert_holds, items_of

gym = pytest.importorskip("gymnasium", reason="needs the gym extra")
wrappers, Mode = gym.wrappers, gym.vector.AutoresetMode

N_STEP = pt.NStep(3, 0.9)
FIELDS = ("obs", "action", "next_obs", "reward", "terminated", "truncated")
SINGLE = {
    "bare": lambda env: env,
    "normalized": lambda env: wrappers.NormalizeReward(wrappers.NormalizeObservation(env)),
    "stacked": lambda env: wrappers.FrameStackObservation(env, 3, padding_type="reset"),
    "short": lambda env: wrappers.RecordEpisodeStatistics(wrappers.TimeLimit(env, 2)),
    "timed": lambda env: wrappers.TimeAwareObservation(env),
}
VECTOR = {
    "normalized": lambda envs: wrappers.vector.NormalizeObservation(envs),
    "listed": lambda envs: wrappers.vector.DictInfoToList(wrappers.vector.ClipReward(envs, 0, 0.5)),
}
every_way = pytest.mark.parametrize("way", ["EnvWriter", "StepWriter"])


def cartpole(wrapper="bare"):
    return SINGLE[wrapper](gym.make("CartPole-v1", max_episode_steps=14))


def assert_items(buffer, episodes, *, as_view):
    """Stacked frames repeat, so the newest stands in for a stack."""
    items, expected = buffer.get(buffer.ids(), view=N_STEP if as_view else None), []
    for item in items_of(episodes, N_STEP):
        expected.append(item | {"obs": np.ravel(item["obs"])[-4:]})
    newest = pt.ReplayBuffer(len(buffer))
    newest.extend(items | {"obs": items["obs"].reshape(len(buffer), -1)[:, -4:]})
    assert_holds(newest, expected)


@pytest.mark.parametrize("way", ["EnvWriter", "StepWriter", "add"])
@pytest.mark.parametrize("wrapper", SINGLE)
def test_a_single_environment(wrapper, way):
    env, buffer, episodes = cartpole(wrapper), pt.ReplayBuffer(999, episodes=pt.Episodes()), []
    by_env, by_step = pt.EnvWriter(buffer, env, N_STEP), pt.StepWriter(buffer, N_STEP)
    env.action_space.seed(0)
    for seed in range(12):
        obs, ended = env.reset(seed=seed)[0], False
        by_env.reset(obs)
        episodes.append([])
        while not ended:
            action = env.action_space.sample()
            result = env.step(action)
            episodes[-1].append(step := dict(zip(FIELDS, (obs, action, *result), strict=False)))
            if way == "EnvWriter":
                by_env.step(action, *result)
            else:
                (buffer if way == "add" else by_step).add(step)
            obs, ended = result[0], result[2] or result[3]
    assert_items(buffer, episodes, as_view=way == "add")


@every_way
@pytest.mark.parametrize(
    ("mode", "inner", "outer"),
    [
        *((mode, inner, None) for mode in Mode for inner in SINGLE),
        (Mode.NEXT_STEP, "bare", "normalized"),
        (Mode.NEXT_STEP, "bare", "listed"),
    ],
)
def test_a_vector_of_environments(mode, inner, outer, way):
    envs = gym.vector.SyncVectorEnv([lambda: cartpole(inner)] * 3, autoreset_mode=mode)
    envs = VECTOR[outer](envs) if outer else envs
    buffer, running, episodes = pt.ReplayBuffer(999), [[], [], []], []
    by_env, by_step = pt.EnvWriter(buffer, envs, N_STEP), pt.StepWriter(buffer, N_STEP, num_envs=3)
    envs.action_space.seed(0)
    obs, stepped = envs.reset(seed=0)[0], np.ones(3, bool)
    by_env.reset(obs)
    for _ in range(70):
        action = envs.action_space.sample()
        result = envs.step(action)
        step, ended = dict(zip(FIELDS, (obs, action, *result), strict=False)), result[2] | result[3]
        step["next_obs"] = (obs := result[0]).copy()
        if mode is Mode.SAME_STEP and ended.any():
            step["next_obs"][ended] = np.stack(result[4]["final_obs"][ended])
        by_env.step(action, *result) if way == "EnvWriter" else by_step.add(step, mask=stepped)
        for env in stepped.nonzero()[0]:
            running[env].append({key: rows[env] for key, rows in step.items()})
            if ended[env]:
                episodes.append(running[env])
                running[env] = []
        if mode is Mode.NEXT_STEP:
            stepped = ~ended
        elif mode is Mode.DISABLED and ended.any():
            by_env.reset(obs := envs.reset(options={"reset_mask": ended})[0], ended)
    by_env.reset(obs), by_step.end_episode()
    assert_items(buffer, episodes + running, as_view=False)
