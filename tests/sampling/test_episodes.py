"""Links between steps, and the horizon, against a dict of each step's successor."""

import copy

import numpy as np
import pytest

import pertools as pt


class Steps:
    """The naive twin. It learns of evictions from the sampler; other tests check those."""

    def __init__(self, episodes):
        self.episodes, self.next, self.ends, self.held = episodes, {}, set(), set()

    def link(self, earlier, later):
        self.next[earlier] = later

    def run(self, item, stored):
        length = 1
        while self.next.get(item) in stored and (self.episodes.across or item not in self.ends):
            item, length = self.next[item], length + 1
        return length

    def drawable(self, stored):
        long_enough = (i for i in stored if self.run(i, stored) >= self.episodes.horizon)
        return set(long_enough) - self.held


@pytest.mark.parametrize(
    "episodes", [pt.Episodes(), pt.Episodes(3), pt.Episodes(4, True)], ids=repr
)
@pytest.mark.parametrize(
    "scheme",
    [pt.Uniform(), pt.RankBased(), pt.DictPriority(), pt.CuriousReplay()],
    ids=lambda scheme: type(scheme).__name__,
)
def test_just_the_steps_that_start_a_run_are_drawn(scheme, episodes):
    if scheme.evict == "lowest" and episodes.horizon > 1:
        with pytest.raises(ValueError, match='does not combine with evict="lowest"'):
            pt.Sampler(24, scheme, episodes=episodes)
        with pytest.raises(ValueError, match='does not combine with evict="lowest"'):
            pt.Sampler(24, episodes=episodes).set_scheme(scheme)
        return
    rng, sampler = np.random.default_rng(0), pt.Sampler(24, scheme, seed=0, episodes=episodes)
    twin, last, draws = Steps(episodes), [-1, -1, -1], 0
    for _ in range(400):
        env, action, ends = rng.integers(3), rng.random(), rng.random() < 0.15
        if action < 0.1:  # The link and the end are told afterwards.
            new = sampler.extend(1, follows=[-1]).id[0]
            sampler.link([new], [last[env]])
            sampler.end_episode([new] * ends)
        else:
            new = sampler.extend(1, [rng.random()], ends=[ends], follows=[last[env]]).id[0]
        twin.link(last[env], new)
        last[env] = new
        twin.ends |= {new} if ends else set()
        some = rng.choice(sampler.ids())
        if action > 0.95:
            sampler.remove([some])
        elif action > 0.85:
            sampler.set_drawable([some], some in twin.held)
            twin.held ^= {some}
        elif action > 0.83:
            sampler = copy.deepcopy(sampler)
        columns = sampler.columns()
        expected = twin.drawable(set(columns["id"]))
        assert set(columns["id"][columns["probability"] > 0]) == expected
        assert sampler.drawable == len(expected)
        if expected:
            assert set(sampler.sample(8).ids) <= expected
            draws += 1
    assert draws > 10


def test_a_priority_stays_in_its_episode_though_links_go_across():
    sampler = pt.Sampler(8, pt.PSER(eps=0, eta=0), episodes=pt.Episodes(4, across=True))
    ids = sampler.extend(4, np.zeros(4), ends=[False, True, False, False]).id
    sampler.update(ids[3:], [1.0])
    assert sampler.priorities(ids).tolist() == [0, 0, 0.4, 1]
    assert sampler.drawable == 1


def test_a_horizon_that_nothing_meets_is_named():
    with pytest.raises(ValueError, match="9 steps fits in a capacity of 8"):
        pt.Sampler(8, episodes=pt.Episodes(9))
    sampler = pt.Sampler(8, episodes=pt.Episodes(3))
    sampler.extend(6, ends=[False, True] * 3)
    with pytest.raises(ValueError, match=r"0 of 6 stored .* start a run of horizon=3"):
        sampler.sample(1)


@pytest.mark.parametrize(("field", "value"), [("next", 99), ("next", 1), ("previous", -5)])
def test_damaged_links_never_reach_a_kernel(field, value):
    sampler = pt.Sampler(8, episodes=pt.Episodes())
    sampler.extend(4)
    state = sampler.state()
    state["links"][field][1] = value
    with pytest.raises(ValueError, match="damaged"):
        pt.Sampler.from_state(state, sampler.scheme)


@pytest.mark.parametrize("edit", ["remove", "pin", "set_scheme"])
def test_masses_that_were_out_of_date_survive_a_rebuild(edit):
    scheme = pt.CuriousReplay(novelty=0, alpha=1, eps=0)
    sampler = pt.Sampler(8, scheme, seed=0)
    ids = sampler.extend(3, [1, 3, 0]).id
    sampler.sample(64)
    getattr(sampler, edit)(scheme if edit == "set_scheme" else ids[2:])
    assert sampler.columns(ids[:2])["probability"] == pytest.approx([0.25, 0.75])
