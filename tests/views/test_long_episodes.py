"""Goals and horizons on long, interleaved episodes, against a dict of links that is walked."""

import numpy as np
import pytest

import pertools as pt


class Chains:
    """Steps are known by their number, which is also the goal that they achieve."""

    def __init__(self, across):
        self.across, self.next, self.ended = across, {}, set()

    def link(self, earlier, later):
        self.next = {a: b for a, b in self.next.items() if b != later}
        if earlier < later and (self.across or earlier not in self.ended):
            self.next[earlier] = later

    def runs(self, stored, over_ends):
        """For each step, its run and its position there."""
        self.next = {a: b for a, b in self.next.items() if a in stored and b in stored}
        links = {a: b for a, b in self.next.items() if over_ends or a not in self.ended}
        found = {}
        for first in stored - set(links.values()):
            run = [first]
            while run[-1] in links:
                run.append(links[run[-1]])
            found |= {step: (run, position) for position, step in enumerate(run)}
        return found


def goals(buffer, ids, goal):
    view = pt.Hindsight(np.equal, 1, goal, achieved="number", desired="goal")
    return buffer.get(ids, view=view)["goal"].tolist()


def check(buffer, chains, rng, with_goals):
    ids, episodes = buffer.ids(), buffer.sampler.episodes
    numbers = buffer.get(ids)["number"].tolist()
    runs = chains.runs(set(numbers), episodes.across)
    expected = [
        episodes.before <= runs[n][1] <= len(runs[n][0]) - episodes.horizon for n in numbers
    ]
    probabilities = buffer.sampler.columns()["probability"]
    assert (probabilities > 0).tolist() == expected
    assert probabilities.sum() == pytest.approx(float(any(expected)))
    if not with_goals:
        return 0
    runs = chains.runs(set(numbers), over_ends=False)
    assert goals(buffer, ids, "final") == [runs[n][0][-1] for n in numbers]
    for row in rng.choice(len(ids), 2):
        run, position = runs[numbers[row]]
        repeated = np.full(20 * len(run), ids[row])
        assert set(goals(buffer, repeated, "future")) == set(run[position:])
        assert set(goals(buffer, repeated, "episode")) == set(run)
    return max(len(run) for run, _ in runs.values())


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize(
    ("episodes", "evict"),
    [
        (pt.Episodes(), "lowest"),
        (pt.Episodes(across=True), "oldest"),
        (pt.Episodes(20), "oldest"),
        (pt.Episodes(before=33), "oldest"),
        (pt.Episodes(7, before=12), "oldest"),
        (pt.Episodes(40, across=True, before=5), "oldest"),
    ],
)
def test_goals_and_drawable_steps(episodes, evict, seed, tmp_path):
    rng, chains = np.random.default_rng(seed), Chains(episodes.across)
    buffer = pt.ReplayBuffer(700, pt.Proportional(evict=evict), seed=0, episodes=episodes)
    ids, latest, longest = [], {}, 0
    for turn in range(400):
        env = rng.choice(3, p=[0.6, 0.3, 0.1])
        for _ in range(rng.integers(1, 9)):
            number, done = len(ids), rng.random() < 0.005
            step = {"number": number, "goal": -1, "reward": 0.0, "done": done}
            follows = ids[latest[env]] if env in latest else -1
            ids += buffer.extend([step], [number + 50 * rng.random()], follows=[follows]).tolist()
            chains.link(latest.get(env, number), number)
            chains.ended |= {number} if done else set()
            latest[env] = number
        earlier, later = buffer.get(rng.choice(buffer.ids(), 2))["number"].tolist()
        match rng.integers(60):
            case 0:
                buffer.remove(ids[later])
            case 1:
                buffer.pin(ids[earlier : earlier + 9], rng.random() < 0.7)
            case 2 | 3:
                buffer.sampler.link([ids[later]], [ids[earlier]])
                chains.link(earlier, later)
            case 4:
                buffer.set(ids[later], {"done": True})
                chains.ended.add(later)
                if not episodes.across:
                    chains.next.pop(later, None)
            case 5:
                buffer.save(tmp_path / "buffer")
                buffer = pt.ReplayBuffer.load(tmp_path / "buffer")
        if turn % 10 == 9:  # The first goals are asked of episodes that exist already.
            longest = max(longest, check(buffer, chains, rng, with_goals=turn > 60))
    assert longest > 100
