"""The manual's recipes for what enters and leaves, each beside a naive twin of its rule."""

import heapq
import random
from pathlib import Path

import numpy as np
import pytest

import pertools as pt

PAGE = (Path(__file__).parents[2] / "docs/recipes.md").read_text(encoding="utf-8")


def recipe(heading, name, capacity):
    """An empty buffer like the one that the section's example calls `name`."""
    names = {"np": np, "pt": pt, "__name__": __name__}
    exec(PAGE.split(f"## {heading}\n")[1].split("```python")[1].split("```")[0], names)
    return pt.ReplayBuffer(capacity, names[name].scheme, key=names[name].key, seed=0)


def probabilities(buffer):
    keys = buffer.at(slice(None))[buffer.key].tolist()
    return dict(zip(keys, buffer.sampler.columns()["probability"], strict=True))


def test_level_replay():
    levels, rng = recipe("Prioritized Level Replay", "levels", 12), random.Random(0)
    scores, staleness, temperature, rho = {}, {}, 0.3, 0.3
    for _ in range(400):
        seed, score = rng.randrange(100), rng.random()
        if scores and rng.random() < 0.5:
            ranked = sorted(scores, key=scores.get, reverse=True)
            masses = {level: (1 + rank) ** (-1 / temperature) for rank, level in enumerate(ranked)}
            wanted = {level: mass / sum(masses.values()) for level, mass in masses.items()}
            if total := sum(staleness.values()):
                wanted = {k: (1 - rho) * p + rho * staleness[k] / total for k, p in wanted.items()}
            assert probabilities(levels) == pytest.approx(wanted)
            batch = levels.sample(1)
            seed = batch.data["seed"].item()
            assert (batch.probabilities[0], batch.weights[0]) == pytest.approx((wanted[seed], 1))
            staleness = {k: 0 if k == seed else count + 1 for k, count in staleness.items()}
        if seed not in scores and len(scores) == 12 and score > min(scores.values()):
            victim = min(scores, key=scores.get)
            del scores[victim], staleness[victim]
        if seed in scores or len(scores) < 12:
            scores[seed] = score
            staleness.setdefault(seed, 0)
        assert (levels.add({"seed": seed}, error=score) is None) == (seed not in scores)
    assert levels.declined > 20


def test_a_prompt_curriculum():
    prompts, rng = recipe("A prompt curriculum", "prompts", 30), random.Random(0)
    weights = {f"task {number}": 1.0 for number in range(30)}
    prompts.extend({"prompt": list(weights)})
    for _ in range(40):
        total = sum(weights.values())
        assert probabilities(prompts) == pytest.approx({k: w / total for k, w in weights.items()})
        batch = prompts.sample(4)
        assert (batch.weights == 1).all()
        texts, rates = batch.data["prompt"].tolist(), [rng.randrange(11) / 10 for _ in range(4)]
        prompts.update(prompts.find(texts), None, signals={"pass_rate": rates})
        for text, rate in zip(texts, rates, strict=True):
            weights[text] = 1.0 if 0.25 < rate < 0.75 else 0.2


def test_rollouts_that_are_used_three_times():
    groups, uses = recipe("Rollouts that are used k times", "groups", 100), {}
    for step in range(60):
        for number in range(6 * step, 6 * step + 6) if len(uses) < 8 else ():
            groups.add({"number": number})
            uses[number] = 0
        batch = groups.sample(4)
        assert batch.probabilities == pytest.approx(1 / len(uses))
        for number in batch.data["number"]:
            uses[number] += 1
        uses = {number: count for number, count in uses.items() if count < 3}
        drawable = groups.sampler.columns()["drawable"]
        assert groups.at(slice(None))["number"][drawable].tolist() == list(uses)


def test_a_reservoir():
    memory, rng, runs = recipe("A reservoir", "memory", 5), random.Random(0), 1500
    ours, naive = np.zeros(20), np.zeros(20)
    for _ in range(runs):
        memory.clear()
        memory.extend({"t": np.arange(20)})
        ours[memory.get(memory.ids())["t"]] += 1
        kept = list(range(5))
        for t in range(5, 20):
            if (place := rng.randrange(t + 1)) < 5:
                kept[place] = t
        naive[kept] += 1
    assert np.abs(ours - naive).max() < 4 * np.sqrt(2 * runs * 0.25 * 0.75)


def test_the_best_k():
    best, rng = recipe("The best k", "best", 7), np.random.default_rng(0)
    returns = rng.uniform(0, 200, 300)
    for stop in range(10, 301, 10):
        best.extend({"return": returns[stop - 10 : stop]}, returns[stop - 10 : stop])
        stored = sorted(best.at(slice(None))["return"], reverse=True)
        assert stored == heapq.nlargest(7, returns[:stop])
