import itertools
from collections import Counter
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import pertools as pt
from pertools.study import Arm, Cliffwalk, NoisyChain, Study, Trace, alpha_for_ess, read
from pertools.study.workloads.cliffwalk import QLearner, transitions, true_values
from tests.study.helpers import QUIET, assert_pser_spreads_within_episodes, one_run, run

EXPERIMENTS = Path(__file__).parents[2] / "experiments"
TRACE = EXPERIMENTS / "data" / "cartpole_td.csv"


@pytest.mark.parametrize("n", [2, 5])
def test_cliffwalk_holds_the_episode_of_every_action_sequence(n):
    walked = Counter()
    for actions in itertools.product((0, 1), repeat=n):
        episode = []
        for state, action in enumerate(actions):
            right = action == state % 2
            ends = not right or state == n - 1
            after = (0, 0) if ends else (1 - 1 / n, state + 1)
            episode.append((2 * state + action, float(right and ends), *after))
            if ends:
                break
        walked[tuple(episode)] += 1
    data = transitions(n, np.random.default_rng(0))
    steps = np.column_stack(list(data.values()))
    episodes = np.split(steps, np.flatnonzero(data["discount"] == 0)[:-1] + 1)
    assert Counter(tuple(map(tuple, episode)) for episode in episodes) == walked
    assert len(steps) == 2 ** (n + 1) - 2


@pytest.mark.parametrize(
    ("workload", "ends"),
    [
        (Cliffwalk(states=4, max_updates=3), lambda data: data["next_state"] == 0),
        (NoisyChain(states=3, updates=20), lambda data: data["state"] == 2),
    ],
)
def test_pser_spreads_within_the_episodes_of_a_chain(workload, ends):
    assert_pser_spreads_within_episodes(workload, ends)


def test_pser_spreads_within_each_pass_through_a_trace(tmp_path):
    np.save(tmp_path / "errors.npy", np.arange(7.0))
    trace = Trace(tmp_path / "errors.npy", passes=3)
    assert_pser_spreads_within_episodes(trace, lambda data: data["position"] == 6)
    assert one_run(trace, pt.PSER(), tmp_path / "out").status == "ok"


@pytest.mark.parametrize(("linear", "kappa"), [(False, np.inf), (True, np.inf), (True, 0.05)])
def test_the_learner_is_gradient_descent_on_the_weighted_mean(linear, kappa):
    n, rng = 4, np.random.default_rng(0)
    learner, data = QLearner(n, linear, rng, kappa), transitions(n, rng)
    features = np.hstack([np.eye(2 * n), np.full((2 * n, 1), float(linear))])
    theta = np.array([*learner.q, 0.0])
    for _ in range(50):
        batch = {name: column[rng.integers(30, size=6)] for name, column in data.items()}
        weights, q = rng.random(6), features @ theta
        best = q.reshape(n, 2).max(axis=1)[batch["next_state"]]
        errors = batch["reward"] + batch["discount"] * best - q[batch["pair"]]
        slopes = errors.clip(-kappa, kappa)
        theta += 0.25 * np.mean((weights * slopes)[:, None] * features[batch["pair"]], axis=0)
        np.testing.assert_allclose(learner.errors(batch), errors, atol=1e-12)
        np.testing.assert_allclose(
            learner.learn(batch, list(weights), 0.25 / 6), errors, atol=1e-12
        )
    np.testing.assert_allclose(learner.q, features @ theta, atol=1e-12)


def test_the_chains_use_the_huber_loss_that_a_scheme_asks_for(tmp_path):
    # The one state is worth 1, and each of two steps moves its value by step_size × kappa.
    chain = NoisyChain(states=1, noisy_states=0, updates=2, step_size=0.5)
    assert one_run(chain, pt.LAP(kappa=0.1), tmp_path).score == pytest.approx(0.9**2)
    walk = Cliffwalk(states=2, max_updates=200)
    assert one_run(walk, pt.LAP(kappa=1), tmp_path).status == "ok"
    assert one_run(walk, pt.LAP(kappa=1e-6), tmp_path).status == "unconverged"


@pytest.mark.parametrize("workload", [Cliffwalk(), NoisyChain()])
def test_a_learner_without_a_target_network_refuses_relo(workload):
    with pytest.raises(ValueError, match="ReLo needs the loss under a target network"):
        Study(workload, ["ReLo"])


def test_cliffwalks_error_is_the_mean_square_over_all_pairs(tmp_path):
    # Q starts within about 0.1 of 0, and hardly moves.
    frozen = Study(Cliffwalk(states=2, step_size=1e-12, max_updates=1), ["Uniform"], seeds=40)
    mean = run(frozen, tmp_path).table("runs").final_mse.mean()
    assert mean == pytest.approx((0.5**2 + 1) / 4 + 0.1**2, abs=0.03)


def test_the_true_values_have_no_td_error():
    learner = QLearner(5, False, np.random.default_rng(0), np.inf)
    learner.q = true_values(5)
    np.testing.assert_allclose(
        learner.errors(transitions(5, np.random.default_rng(0))), 0, atol=1e-15
    )


def test_cliffwalk_medians_lie_within_an_independent_implementations_quartiles(tmp_path):
    points = read(EXPERIMENTS / "studies" / "cliffwalk_reference.toml").points
    arms = {point.label: point.scheme for point in points if point.workload.states == 6}
    runs = run(Study(Cliffwalk(states=6), arms, seeds=30, recorder=QUIET), tmp_path).table("runs")
    medians = runs.groupby(["states", "scheme", "alpha"], as_index=False).score.median()
    both = medians.merge(pd.read_csv(EXPERIMENTS / "data" / "cliffwalk_reference.csv"))
    assert len(both) == 5
    assert both.score.between(both.lower_quartile, both.upper_quartile).all(), both


@pytest.mark.parametrize("settings", [{"max_updates": 20}, {"max_updates": 5000, "step_size": 50}])
def test_a_capped_or_diverging_run_is_unconverged_at_the_cap(tmp_path, settings):
    row = one_run(Cliffwalk(states=4, **settings), pt.Proportional(), tmp_path)
    assert (row.status, row.score) == ("unconverged", settings["max_updates"])


def test_the_oracle_arm_keeps_priorities_fresh_and_learns_sooner(tmp_path):
    scheme = pt.Proportional(alpha=1, beta=0, eps=1e-4)
    arms = [Arm("stale", scheme), Arm("fresh", scheme, refresh_every=1)]
    results = run(Study(Cliffwalk(states=6), arms, seeds=3), tmp_path)
    scores = results.table("runs").groupby("arm").score
    assert scores.max()["fresh"] < scores.min()["stale"]
    distance = results.table("staleness").groupby("arm").total_variation.mean()
    assert distance["fresh"] < distance["stale"] / 2
    assert results.table("timings").buffer_share.between(0, 1, inclusive="neither").all()


def test_priorities_chase_noise(tmp_path):
    arms = {"uniform": pt.Uniform(), "greedy": pt.Proportional(alpha=1, beta=0)}
    results = run(Study(NoisyChain(updates=2000), arms, seeds=3), tmp_path)
    means = results.table("runs").groupby("arm")[["score", "noisy_draws"]].mean()
    assert means.noisy_draws["uniform"] == pytest.approx(2 / 10, abs=0.02)
    assert means.noisy_draws["greedy"] > 0.6
    assert means.score["greedy"] > means.score["uniform"]
    assert "staleness" in results.names


def test_without_noise_the_chain_is_learnt_even_from_distinct_draws(tmp_path):
    chain = NoisyChain(states=3, noise=0, updates=600)
    assert one_run(chain, pt.Uniform(draw="without_replacement"), tmp_path).score < 1e-10


def ess(mass):
    return mass.sum() ** 2 / (len(mass) * (mass**2).sum())


def test_the_cartpole_trace_gives_its_known_figures(tmp_path):
    arms = {"a": pt.Proportional(), "b": pt.Proportional(alpha=1), "c": pt.RankBased()}
    trace = Trace(TRACE, known_errors=True, adds_per_batch=500, target_ess=[0.1, 0.5])
    results = run(Study(trace, arms, seeds=2), tmp_path)
    runs = results.table("runs").query("seed == 0")
    assert runs.trace_ess_fraction.round(3).tolist() == [0.258, 0.020, 0.082]
    np.testing.assert_allclose(runs.final_ess_fraction, runs.trace_ess_fraction)
    assert set(runs.trace_top1_share.round(2)) == {0.53}

    sizes = np.abs(np.loadtxt(TRACE, delimiter=",", skiprows=1)[:, 1]) + 1e-6
    bases = {"Proportional": sizes, "RankBased": 1 / np.arange(1, len(sizes) + 1)}
    alphas = results.table("alphas")
    assert len(alphas) == 3 * 2
    for row in alphas.itertuples():
        assert ess(bases[row.scheme] ** row.alpha) == pytest.approx(row.target_ess, rel=1e-4)


def test_an_effective_size_out_of_reach_has_no_alpha():
    assert np.isnan(alpha_for_ess([2.0, 2.0, 2.0], pt.Proportional(), 0.5))
    assert np.isnan(alpha_for_ess([0.0, 0.0, 1.0], pt.DequePriority(), 0.9))
    assert np.isnan(alpha_for_ess([1.0, 2.0], pt.Uniform(), 0.5))
    assert alpha_for_ess([1.0, 2.0], pt.RankBased(), 1) == 0


@pytest.mark.parametrize(("evict", "kept"), [("oldest", [1, 1, 1, 1]), ("lowest", [9, 1, 1, 1])])
def test_a_buffer_smaller_than_the_trace_shows_eviction(tmp_path, evict, kept):
    np.save(tmp_path / "errors.npy", [9.0] + [1.0] * 19)
    trace = Trace(tmp_path / "errors.npy", known_errors=True, adds_per_batch=1)
    scheme = pt.Proportional(alpha=1, eps=0, evict=evict)
    row = one_run(trace, scheme, tmp_path / "out", buffer={"capacity": 4})
    assert row.final_ess_fraction == pytest.approx(ess(np.array(kept, dtype=float)))


def test_a_new_items_priority_decides_whether_it_is_seen(tmp_path):
    arms = [Arm("arm", pt.Proportional(alpha=1), grid={"initial": ["max_seen", 1e-9]})]
    study = Study(Trace(TRACE, adds_per_batch=16), arms, seeds=1, buffer={"capacity": 500})
    eager, shy = run(study, tmp_path).table("runs").never_replayed
    assert eager < 0.05 and shy > 0.5


NEEDS = {'"dqn"': ("torch", "minatar"), '"sb3"': ("stable_baselines3",), "MuJoCo": ("mujoco",)}


@pytest.mark.parametrize("name", sorted(p.parent.name for p in EXPERIMENTS.glob("*/*/study.json")))
def test_each_stored_result_is_of_its_study_file(name):
    path = EXPERIMENTS / "studies" / f"{name}.toml"
    for word, packages in NEEDS.items():
        for package in packages if word in path.read_text(encoding="utf-8") else ():
            pytest.importorskip(package, reason=f"this study needs {package}")
    runs = pt.study.load(EXPERIMENTS / "results" / path.stem).table("runs")
    study = read(path)
    assert set(zip(runs.arm, runs.seed, strict=True)) == set(study.runs())
    for point in study.points:
        own = runs[runs.task == point.task] if study.tasks else runs
        first = own.drop_duplicates("arm").set_index("arm")
        if "workload_updates" in first:  # ERE has a setting of that name too.
            first["updates"] = first["workload_updates"]
        settings = {**point.workload.settings(), **vars(point.buffer), "alpha": point.scheme.alpha}
        settings["beta"] = point.scheme.beta
        tuned = {name for (_, name), _ in point.tuned}
        numbers = {
            name: value
            for name, value in settings.items()
            if isinstance(value, int | float) and name not in tuned
        }
        # A setting that is newer than the results had its default in them.
        stored = {name: getattr(type(point.workload), name, None) for name in numbers}
        # A number is stored as text where another arm has a schedule.
        assert stored | first.loc[point.label].filter(numbers).astype(float).to_dict() == numbers
