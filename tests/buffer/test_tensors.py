from typing import NamedTuple

import numpy as np
import pytest

import pertools as pt


@pytest.fixture
def torch():
    return pytest.importorskip("torch", reason="needs the torch extra")


@pytest.fixture(params=["cpu", "cuda"])
def device(request, torch):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    return request.param


@pytest.mark.parametrize("dtype", ["float32", "float64", "float16", "bfloat16"])
@pytest.mark.parametrize("storage", [None, [pt.Frames(), pt.Finite()]])
def test_add_and_update_take_tensors_with_gradients(torch, device, dtype, storage):
    buffer = pt.ReplayBuffer(5, pt.PSER(eps=0), storage=storage)
    leaf = torch.arange(6, dtype=getattr(torch, dtype), device=device, requires_grad=True)
    obs, ended = (leaf * 0.5).reshape(2, 3).T, torch.tensor([True, True], device=device)
    buffer.add({"obs": obs, "done": ended[0]}, leaf[1] * 2)
    buffer.extend({"obs": [obs, obs], "done": ended}, leaf[2:4])
    assert buffer.at(slice(None))["obs"].tolist() == [[[0, 1.5], [0.5, 2], [1, 2.5]]] * 3
    assert list(buffer.priorities.values()) == [2, 2, 3]
    buffer.update(torch.as_tensor(buffer.ids(), device=device), -100 * leaf[:3, None] ** 2 - 4)
    assert list(buffer.priorities.values()) == [4, 104, 404]
    assert leaf.tolist() == [0, 1, 2, 3, 4, 5]


class Step(NamedTuple):
    obs: dict
    reward: float
    note: str


def drawn():
    buffer = pt.ReplayBuffer(5, seed=0)
    buffer.add(Step({"image": np.arange(4, dtype=np.uint8)}, 0.5, "a"))
    return buffer, buffer.sample(3)


def test_a_batch_on_the_cpu_is_not_copied(torch):
    _, batch = drawn()
    tensors = batch.to_torch()
    pairs = [
        (tensors.data.obs["image"], batch.data.obs["image"]),
        *zip(tensors[1:], batch[1:], strict=True),
    ]
    assert all(tensor.data_ptr() == array.ctypes.data for tensor, array in pairs)
    assert type(tensors.data) is Step
    assert list(tensors.data.note) == ["a"] * 3


def test_a_batch_goes_to_a_device_and_its_ids_come_back(torch, device):
    buffer, batch = drawn()
    tensors = batch.to_torch(device, torch.float32)
    assert tensors.data.reward.device.type == tensors.weights.device.type == device
    assert (tensors.data.reward.dtype, tensors.ids.dtype) == (torch.float32, torch.int64)
    assert tensors.data.obs["image"].dtype == torch.uint8
    buffer.update(tensors.ids, tensors.data.reward * 8)
    assert buffer.priorities[0] == pytest.approx(4)


def test_the_device_is_the_one_asked_for(torch):
    _, batch = drawn()
    assert batch.to_torch("meta").data.obs["image"].is_meta
    with pytest.raises(ValueError, match="'gpu' is not a torch device"):
        batch.to_torch("gpu")
    with pytest.raises(TypeError, match="dtype must be a torch float"):
        batch.to_torch(dtype=np.float32)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_add_and_update_take_jax_arrays(dtype):
    jnp = pytest.importorskip("jax.numpy", reason="needs JAX")
    buffer, values = pt.ReplayBuffer(5, pt.PSER(eps=0)), jnp.arange(3, dtype=dtype)
    buffer.add({"obs": values, "done": jnp.array(True)}, values[2])
    buffer.extend({"obs": jnp.stack([values] * 2), "done": jnp.ones(2, bool)})
    assert buffer.at(slice(None))["obs"].tolist() == [[0, 1, 2]] * 3
    buffer.update(jnp.asarray(buffer.ids()), -values - 10)
    assert list(buffer.priorities.values()) == [10, 11, 12]


@pytest.mark.parametrize("name", ["bfloat16", "float16"])
def test_discounts_and_weights_are_not_rounded_to_half_precision(torch, name):
    dtype = getattr(torch, name)
    buffer = pt.ReplayBuffer(9, seed=0, episodes=pt.Episodes())
    steps = {"obs": np.ones(5), "reward": np.ones(5), "terminated": np.zeros(5, bool)}
    buffer.extend(steps | {"next_obs": np.ones(5)}, errors=np.arange(1.0, 6.0))
    batch = buffer.sample(32, view=pt.NStep(1, 0.999))
    tensors = batch.to_torch(dtype=dtype)
    assert tensors.data["obs"].dtype == dtype
    assert tensors.data["discount"].tolist() == [float(np.float32(0.999))] * 32
    assert tensors.weights.dtype == torch.float32
    assert tensors.weights.tolist() == batch.weights.tolist()
