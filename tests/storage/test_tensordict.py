import numpy as np
import pytest

import pertools as pt
from pertools.storage import map_leaves
from tests.buffer.support import assert_same

tensordict = pytest.importorskip("tensordict", reason="needs tensordict")
torch = pytest.importorskip("torch", reason="needs the torch extra")


def step(t):
    after = {"reward": torch.tensor([t / 2]), "done": torch.tensor([t == 1])}
    return tensordict.TensorDict({"obs": torch.full((2,), t), "next": after, "task": "push"}, [])


def assert_holds_four_steps(buffer):
    after = {"reward": np.float32([[0], [0.5], [1], [1.5]]), "done": np.arange(4)[:, None] == 1}
    expected = {"obs": np.arange(4).repeat(2).reshape(4, 2), "next": after}
    data = map_leaves(np.asarray, buffer.at(slice(None)))
    assert data.pop("task").tolist() == ["push"] * 4
    assert_same(data, expected)


def shared_text(steps):
    return torch.stack(steps).exclude("task").set("task", "push")


@pytest.mark.parametrize("storage", [None, pt.Device("cpu")])
@pytest.mark.parametrize("join", [None, list, torch.stack, tensordict.lazy_stack, shared_text])
def test_a_nested_tensordict_is_stored_as_a_dict(join, storage):
    buffer = pt.ReplayBuffer(9, storage=storage)
    for steps in ([step(0), step(1)], [step(2), step(3)]):
        if join is None:
            buffer.add(steps[0]), buffer.add(steps[1])
        else:
            buffer.extend(join(steps))
    assert_holds_four_steps(buffer)


def test_set_takes_a_tensordict():
    buffer = pt.ReplayBuffer(9)
    ids = buffer.extend([step(7)] * 4)
    buffer.set(ids, shared_text([step(t) for t in range(4)]))
    assert_holds_four_steps(buffer)


def test_a_tensorclass_is_stored_as_a_dict():
    @tensordict.tensorclass
    class Step:
        obs: torch.Tensor

    buffer = pt.ReplayBuffer(9)
    buffer.add({"step": Step(torch.zeros(2))})
    buffer.extend({"step": Step(torch.ones(1, 2), batch_size=[1])})
    assert_same(buffer.at(slice(None)), {"step": {"obs": np.float32([[0, 0], [1, 1]])}})


def test_a_tensordict_ends_episodes():
    buffer = pt.ReplayBuffer(9, episodes=pt.Episodes())
    buffer.add(step(0))
    buffer.extend(torch.stack([step(t) for t in (1, 2, 3)]))
    windows = buffer.get(buffer.ids(), view=pt.Window(2))
    assert windows["mask"][:, 1].tolist() == [True, False, True, False]
