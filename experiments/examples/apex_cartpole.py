"""Ape-X (Horgan et al. 2018) on CartPole: several actors, one buffer, and one learner.

Run it with `python -m experiments.examples.apex_cartpole`, which needs the torch and gym extras.
With `--ray local`, or `--ray ADDRESS` for a cluster of your own, the same actors run on Ray.
"""

import argparse
import multiprocessing
from contextlib import nullcontext, suppress
from itertools import count
from typing import Any

import gymnasium as gym
import numpy as np

import pertools as pt

GAMMA, BATCH = 0.99, 128
SAMPLES_PER_ADD = 32  # one update for every four steps
Layers = dict[str, Any]


def q_values(layers: Layers, obs: Any) -> Any:
    """The learner's network in NumPy, so that an actor needs no torch."""
    for i in (0, 2):
        obs = np.maximum(layers[f"w{i}"] @ obs + layers[f"b{i}"], 0)
    return layers["w4"] @ obs + layers["b4"]


def actor(replay: Any, network: Any, exploration: float, seed: int) -> None:
    """Plays until the server closes. `network` is a second served buffer, of one item."""
    env, rng = gym.make("CartPole-v1"), np.random.default_rng(seed)
    obs, _ = env.reset(seed=seed)
    with suppress(ConnectionError), replay, network:
        writer = pt.StepWriter(replay, pt.NStep(3, GAMMA))
        network.wait(1)
        for step in count():
            if step % 50 == 0:
                layers = {name: rows[0] for name, rows in network.sample(1).data.items()}
            values = q_values(layers, obs)
            action = rng.integers(2) if rng.random() < exploration else values.argmax()
            next_obs, reward, terminated, truncated, _ = env.step(action)
            later = 0 if terminated else GAMMA * q_values(layers, next_obs).max()
            transition = {"obs": obs, "action": action, "reward": np.float32(reward)}
            transition |= {"next_obs": next_obs, "terminated": terminated, "truncated": truncated}
            # The actor's own error is the item's first priority.
            writer.add(transition, errors=reward + later - values[action])
            obs = env.reset()[0] if terminated or truncated else next_obs


def learner(replay: Any, network: Any, wait: Any, updates: int, seed: int) -> float:
    """`replay` and `network` are the buffers themselves, or on Ray their clients."""
    from experiments.examples.dqn_cartpole import Agent, greedy_return

    agent, best = Agent(seed), 0.0
    for update in range(updates):
        if update % 10 == 0:
            tensors = agent.online.state_dict().items()
            network.add({f"{name[2]}{name[0]}": tensor for name, tensor in tensors})
        wait(BATCH)
        agent.learn(replay)
        if (update + 1) % min(1000, updates) == 0:
            best = max(best, score := greedy_return(agent.act, update))
            print(f"update {update + 1:6,}: mean return {score:5.1f} of 500", flush=True)
    return best


def train(updates: int, actors: int, seed: int, ray: Any = None) -> float:
    """The best mean return. `ray` is that module, connected, or None for processes."""
    replay, network = pt.ReplayBuffer(50_000, min_size=500, seed=seed), pt.ReplayBuffer(1)
    serve: Any = pt.serve
    if ray is not None:
        from pertools.integrations.ray import serve
    with serve(replay, samples_per_add=SAMPLES_PER_ADD) as steps, serve(network) as weights:
        rates = np.geomspace(0.4, 0.02, actors)
        jobs = [(steps.client(), weights.client(), e, seed + i) for i, e in enumerate(rates)]
        if ray is None:
            context = multiprocessing.get_context("spawn")
            running = [context.Process(target=actor, args=job, daemon=True) for job in jobs]
            for process in running:
                process.start()
            best = learner(replay, network, steps.wait, updates, seed)
        else:
            running = [ray.remote(num_cpus=0)(actor).remote(*job) for job in jobs]
            with steps.client() as remote_replay, weights.client() as remote_network:
                best = learner(remote_replay, remote_network, remote_replay.wait, updates, seed)
    if ray is None:
        for process in running:
            process.join()
    else:
        ray.get(running)
    return best


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--updates", type=int, default=6000, help="batches to learn from")
    parser.add_argument("--actors", type=int, default=3)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--ray", metavar="ADDRESS", help="'local' starts two nodes on this machine")
    given = parser.parse_args()
    cluster: Any = nullcontext()
    if given.ray == "local":
        from experiments.local_ray import local_cluster

        cluster = local_cluster()
    elif given.ray:
        import ray

        ray.init(given.ray)
        cluster = nullcontext(ray)
    with cluster as connected:
        train(given.updates, given.actors, given.seed, connected)


if __name__ == "__main__":
    main()
