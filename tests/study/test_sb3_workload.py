from unittest import mock

import numpy as np
import pytest

import pertools as pt
from pertools.study import SB3, Arm, Study, read
from tests.study.helpers import (
    assert_pser_spreads_within_episodes,
    assert_same_tables,
    one_run,
    run,
    write,
)

pytest.importorskip("stable_baselines3", reason="needs the sb3 extra")

import gymnasium as gym

SHORT = {
    "env_options": {"max_episode_steps": 5},
    "steps": 40,
    "learning_starts": 20,
    "batch_size": 8,
    "hidden": [8],
    "evaluations": 2,
    "eval_episodes": 2,
}


class Aiming(gym.Env):
    """One step an episode, which pays more the nearer the action is to the observation."""

    observation_space = action_space = gym.spaces.Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.goal = self.np_random.uniform(-0.8, 0.8, 1).astype("f4")
        return self.goal, {}

    def step(self, action):
        miss = abs(float(action[0] - self.goal[0]))
        return self.goal, -miss, True, False, {"is_success": miss < 0.3}


gym.register("Aiming-v0", Aiming)


@pytest.mark.parametrize(
    ("algorithm", "exploration"), [("SAC", {"ent_coef": 0.01}), ("TD3", {"action_noise": 0.2})]
)
def test_it_learns(algorithm, exploration, tmp_path):
    settings = {"steps": 220, "hidden": [32], "batch_size": 32, "learning_rate": 0.01}
    workload = SB3(algorithm, "Aiming-v0", eval_episodes=20, **settings, **exploration)
    row = one_run(workload, pt.Proportional(), tmp_path)
    assert row.score > -0.15  # Always aiming at the middle scores -0.4.
    assert row.success > 0.9


def test_a_study_file_varies_algorithms_and_their_own_keywords(tmp_path):
    file = write(
        tmp_path / "study.toml",
        """
        seeds = 1
        [workload]
        type = "sb3"
        env_options = { max_episode_steps = 5 }
        steps = 40
        learning_starts = 30
        hidden = [8]
        evaluations = 4
        n_envs = 2

        [[arms]]
        scheme = "LAP"
        algorithm = "td3"
        grid.policy_delay = [1, 2]

        [[arms]]
        scheme = "Uniform"
        algorithm = "DQN"
        env = "CartPole-v1"
        train_freq = [1, "step"]
        """,
    )
    results = run(read(file), tmp_path / "out")
    runs = results.table("runs")
    assert runs.status.tolist() == ["ok"] * 3, runs.error.tolist()
    assert runs.algorithm.tolist() == ["TD3", "TD3", "DQN"]
    assert runs.batch_size.tolist() == [256, 256, 32]
    assert runs.score[0] != runs.score[1]
    curves = results.table("curves")
    assert curves.step.tolist() == [10, 20, 30, 40] * 3
    np.testing.assert_array_equal(curves.value[curves.step == 40], runs.score)
    assert {"staleness", "bias"} <= set(results.names)
    assert "stable_baselines3" in results.meta["versions"]


def test_tasks_and_tuning(tmp_path):
    file = write(
        tmp_path / "study.toml",
        """
        seeds = 1
        arms = ["Proportional"]
        tasks = [{ name = "aim", env = "Aiming-v0" }, { name = "swing", env = "Pendulum-v1" }]
        tune = { seeds = 1, learning_rate = [0.001, 0.1] }
        [workload]
        type = "sb3"
        env_options = { max_episode_steps = 5 }
        steps = 12
        learning_starts = 8
        hidden = [8]
        evaluations = 1
        """,
    )
    results = run(read(file), tmp_path / "out")
    runs, tried = results.table("runs"), results.table("tuning")
    assert runs.env.tolist() == ["Aiming-v0", "Pendulum-v1"]
    assert tried.score.nunique() == 4
    best = tried.loc[tried.groupby("task", sort=False).score.idxmax()]
    assert runs.learning_rate.tolist() == best.learning_rate.tolist()


def test_runs_repeat_and_neither_evaluations_nor_the_microscope_change_them(tmp_path):
    study = Study(SB3(**SHORT), ["RankBased"], seeds=1)
    first, second = run(study, tmp_path / "a"), run(study, tmp_path / "b")
    assert_same_tables(first, second)
    workload, unwatched = SB3(**SHORT | {"evaluations": 7}), {"enabled": False}
    other = one_run(workload, pt.RankBased(), tmp_path / "c", recorder=unwatched)
    assert other.score == first.table("runs").score[0]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"algorithm": "PPO"}, "The choices are 'SAC'"),
        ({"learning_rat": 1}, "did you mean 'learning_rate'"),
        ({"policy_delay": 2}, "with SAC has no setting 'policy_delay'"),
        ({"buffer_size": 10}, "capacity"),
        ({"gamma": 2}, "gamma must be at most 1"),
        ({"batch_size": 0}, "batch_size must be at least 1"),
        ({"env": "CartPole-v1"}, "SAC needs continuous actions"),
        ({"algorithm": "DQN"}, "DQN needs discrete actions"),
        ({"steps": 100}, "learning_starts"),
        ({"laber": 4}, "Uniform"),
        ({"hindsight": True}, "achieved_goal"),
        ({"ent_coef": "learned"}, "learned"),
    ],
    ids=str,
)
def test_what_cannot_work_is_refused_before_any_run(settings, message):
    with pytest.raises(ValueError, match=message):
        Study(SB3(**settings), [Arm("Proportional")])


def test_hindsight(tmp_path):
    gym.register("Bits-v0", "stable_baselines3.common.envs:BitFlippingEnv", kwargs={"n_bits": 3})
    settings = SHORT | {"replay_buffer_kwargs": {"n_sampled_goal": 1}}
    real = pt.Hindsight.check
    with mock.patch.object(pt.Hindsight, "check", autospec=True, side_effect=real) as check:
        one_run(SB3("DQN", "Bits-v0", hindsight=True, **settings), pt.Proportional(), tmp_path)
    assert check.call_args.args[0].share == 0.5


@pytest.mark.parametrize("envs", [1, 2])
def test_pser_spreads_within_episodes(envs):
    fifth_steps = np.arange(40) // envs % 5 == 4
    assert_pser_spreads_within_episodes(SB3(n_envs=envs, **SHORT), lambda _: fifth_steps, envs)
