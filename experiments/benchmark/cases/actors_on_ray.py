"""A Ray actor adds in calls of 64, while the driver runs cycles of 256 without a pause.

The buffer is on one node of a local cluster, and the adding actor on another. The peer is TorchRL's
`RayReplayBuffer` with its prioritized sampler and its default transport, whose `extend` waits
for each answer. Both buffers are full, at a capacity of 2^16.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from experiments.benchmark.actor import MOST_ROUNDS, Actor, learn_until
from experiments.benchmark.contestants import Ours
from experiments.benchmark.table import OURS, Medians, Rows, Target, row
from experiments.benchmark.work import ALPHA, BETA, Work
from experiments.local_ray import local_cluster

NEEDS = ("ray", "torchrl")
WORK = Work(2**16)
ON_FIRST, ON_SECOND = ({"num_cpus": 0, "resources": {f"node{i}": 1}} for i in (0, 1))


def torchrl() -> tuple[Any, Callable[[Any], object]]:
    import torch
    from tensordict import TensorDict
    from torchrl.data import LazyTensorStorage, PrioritizedSampler, RayReplayBuffer

    buffer = RayReplayBuffer(
        remote_config=ON_FIRST,
        storage=partial(LazyTensorStorage, WORK.capacity),
        sampler=partial(PrioritizedSampler, WORK.capacity, ALPHA, BETA),
    )
    buffer.extend(TensorDict(WORK.items(WORK.capacity), [WORK.capacity]))

    def cycle(errors: Any) -> None:
        _, info = buffer.sample(256, return_info=True)
        buffer.update_priority(info["index"], torch.from_numpy(errors).float())

    return buffer, cycle


def measure(rounds: int) -> Rows:
    found = defaultdict(list)
    with local_cluster() as ray:
        from pertools.integrations.ray import serve

        server = serve(Ours(WORK).buffer, actor_options=ON_FIRST)
        client, (theirs, their_cycle) = server.client(), torchrl()
        cycles = {OURS: lambda e: client.update(client.sample(256).ids, e), "TorchRL": their_cycle}
        remote = ray.remote(**ON_SECOND)(Actor).remote
        actors = {OURS: remote(OURS, client), "TorchRL": remote("TorchRL", theirs.client())}
        ray.get([actor.turn.remote(64) for actor in actors.values()])  # warms up
        for _ in range(min(rounds, MOST_ROUNDS)):
            for name, actor in actors.items():
                turn = actor.turn.remote(64).future()
                found["cycle beside it", name, "µs"].append(learn_until(turn.done, cycles[name]))
                found["added", name, "items/s"].append(turn.result())
        theirs.close()
        server.close()
    for (what, name, unit), values in found.items():
        yield row(what, name, values, unit, capacity=WORK.capacity, batch=64)


def targets(median: Medians) -> Iterator[Target]:
    ratio = median.ratios("added", OURS, "TorchRL")
    yield Target("items a second on Ray, in calls of 64, ÷ TorchRL's", ratio, at_least=1)
    cost = median.ratios("cycle beside it", OURS, "TorchRL")
    yield Target("the learner's cycle meanwhile, ÷ TorchRL's", cost)
