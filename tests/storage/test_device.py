"""`Device` storage, against the same buffer on the host: on the CPU, and on CUDA if it is there."""

import copy
import pickle
import sys
from unittest import mock

import numpy as np
import pytest

import pertools as pt
from pertools.storage import map_leaves
from tests.buffer.support import assert_same, every_scheme, numbered, stacked
from tests.buffer.test_episodes import WithNext
from tests.buffer.test_threads_and_interrupts import assert_one_of, interrupted
from tests.checkpoint.test_checkpoints import edit

torch = pytest.importorskip("torch", reason="needs the torch extra")


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    return request.param


def on(device, data):
    def moved(leaf):
        array = np.asarray(leaf)
        return torch.as_tensor(array, device=device) if array.dtype.kind in "fiub" else leaf

    return map_leaves(moved, data)


def from_device(device, data):
    """The same data as NumPy arrays. Every number must have been on the device."""

    def moved(leaf):
        if not torch.is_tensor(leaf):
            assert leaf.dtype == object
            return leaf
        assert leaf.device.type == device
        assert not leaf.requires_grad
        return leaf.cpu().numpy()

    return map_leaves(moved, data)


def assert_like_host(device, batch, host):
    assert_same(from_device(device, (batch.data, batch.weights)), (host.data, host.weights))
    assert_same((batch.ids, batch.probabilities), (host.ids, host.probabilities))


def twins(device, capacity=9, *arguments, **options):
    storages = pt.Device(device), None
    return [pt.ReplayBuffer(capacity, *arguments, seed=0, storage=s, **options) for s in storages]


def everything(device, buffer):
    return from_device(device, buffer.at(slice(None)))


@every_scheme
def test_it_goes_on_as_a_buffer_on_the_host_does(device, scheme):
    buffer, host = twins(device, 9, scheme)
    for number, count in enumerate([4, 1, 3, 0, 7, 25, 2, 1, 5]):
        items = stacked([numbered(10 * number + k) for k in range(count or 1)])
        if count:
            assert_same(buffer.extend(on(device, items)), host.extend(items))
        else:
            assert buffer.add(on(device, numbered(3))) == host.add(numbered(3))
        batch, expected = buffer.sample(3), host.sample(3)
        assert_like_host(device, batch, expected)
        buffer.update(batch.ids, batch.data["number"] % 5 + 1.0)
        host.update(expected.ids, expected.data["number"] % 5 + 1.0)
        states = np.arange(20, dtype=np.float32).reshape(4, 5)
        ids = [*batch.ids, 0]
        buffer.set(ids, {"state": on(device, states)}), host.set(ids, {"state": states})
        buffer.pin(ids[0], number < 3), host.pin(ids[0], number < 3)
        buffer.remove(ids[1]), host.remove(ids[1])
        assert_same(everything(device, buffer), host.at(slice(None)))


def test_tensors_never_cross_to_the_host():
    """A tensor on the meta device has no values, so any crossing would raise."""
    buffer = pt.ReplayBuffer(5, storage=pt.Device("meta"))
    items = {"obs": torch.ones(3, 4, device="meta"), "action": torch.ones(3, device="meta").long()}
    first = {name: leaf[0] for name, leaf in items.items()}
    buffer.extend(items), buffer.extend(items), buffer.add(first), buffer.extend([first, first])
    buffer.set(buffer.ids([0, 3, 1]), {"obs": items["obs"].bfloat16()})
    batch = buffer.sample(7)
    assert batch.data["obs"].shape == (7, 4)
    assert batch.data["obs"].is_meta
    assert batch.weights.is_meta


def test_any_input_is_copied_and_kept_apart_from_autograd(device):
    buffer = pt.ReplayBuffer(5, storage=pt.Device(torch.device(device)))
    with torch.inference_mode():
        buffer.add({"obs": torch.zeros(2, device=device)})
    leaf, frozen = torch.ones(2, device=device, requires_grad=True), np.full(2, 2, np.float32)
    frozen.setflags(write=False)
    given = leaf * 1
    for obs in (given, frozen, [3, 3], torch.full((2,), 4, dtype=torch.bfloat16)):
        buffer.add({"obs": obs})
    given += 9
    buffer.at(1)["obs"] += 9
    assert everything(device, buffer)["obs"][:, 0].tolist() == [0, 1, 2, 3, 4]
    (buffer.sample(2).data["obs"] * leaf).sum().backward()


DTYPES = ["bool", "uint8", "int16", "int64", "float16", "float32", "float64"]


@pytest.mark.parametrize("stored", [*DTYPES, "uint16", "complex64"])
def test_a_cast_is_made_or_refused_as_on_the_host(device, stored):
    buffer, host = twins(device, 3, example={"x": np.zeros(2, stored)})
    for dtype in DTYPES:
        for value in (0, 1, -1, 0.5, 300, 2049, 2**24 + 1, 1e300, np.inf):
            with np.errstate(all="ignore"):
                items = {"x": np.array([[1, value]] * 2).astype(dtype)}
            try:
                host.extend(items)
            except ValueError:
                with pytest.raises(ValueError, match="cannot hold"):
                    buffer.extend(on(device, items))
            else:
                buffer.extend(on(device, items))
            assert_same(everything(device, buffer), host.at(slice(None)))


def test_an_integer_widens_and_a_refusal_changes_nothing(device):
    buffer = pt.ReplayBuffer(3, storage=[pt.Device(device), pt.Finite()])
    buffer.add({"obs": torch.ones(2), "reward": 3})
    before = everything(device, buffer)
    for obs, error, message in [
        (torch.ones(3), None, "'obs' must have shape"),
        (torch.tensor([0, np.nan]), None, "'obs' must be finite"),
        (torch.ones(2), np.nan, "NaN"),
    ]:
        with pytest.raises(ValueError, match=message):
            buffer.add({"obs": obs.to(device), "reward": 0.5}, error)
    assert_same(everything(device, buffer), before)
    buffer.add({"obs": torch.ones(2), "reward": torch.tensor(0.5, device=device)})
    assert_same(everything(device, buffer)["reward"], np.array([3, 0.5], np.float32))
    assert buffer.layout.fields[1].dtype == np.float32


def test_an_interrupted_extend_has_happened_or_not(device):
    original, items = twins(device, 3)[0], on(device, {"a": np.arange(4), "b": np.arange(4.0)})
    original.extend({"a": [7, 8], "b": [7.0, 8.0]})
    states = [{"a": np.array(kept), "b": np.array(kept, float)} for kept in ([7, 8], [1, 2, 3])]
    place = 0
    while interrupted(lambda b: b.extend(items), buffer := copy.deepcopy(original), place):
        assert_one_of(everything(device, buffer), *states)
        place += 1
    assert place > 20


def test_views_the_recorder_and_laber(device):
    options = {"episodes": pt.Episodes()}
    buffer, host = twins(device, 9, pt.Uniform(), **options)
    for each in (buffer, host):
        each.recorder = pt.Recorder(true_errors=lambda data: data["state"][:, 0])
        each.extend([numbered(number) | {"depth": np.uint16(9)} for number in range(12)])
    batch, expected = (each.sample(9, view=WithNext()) for each in (buffer, host))
    assert batch.data.pop("noise") == expected.data.pop("noise")
    assert_like_host(device, batch, expected)
    wrapped = [pt.LaBER(each, lambda data: data["number"]) for each in (buffer, host)]
    assert_like_host(device, wrapped[0].sample(4), wrapped[1].sample(4))
    assert buffer.recorder.items().equals(host.recorder.items())


def test_a_checkpoint_moves_between_device_host_and_disk(device, tmp_path):
    buffer, host = twins(device)
    for each, name in ((buffer, "device"), (host, "host")):
        each.extend([numbered(number) for number in range(12)], np.arange(12.0))
        each.save(tmp_path / name)
    pickled, expected = pickle.dumps(buffer), host.sample(5)
    for twin in (
        pickle.loads(pickled),
        pt.ReplayBuffer.load(tmp_path / "device"),
        pt.ReplayBuffer.load(tmp_path / "host", storage=pt.Device(device)),
    ):
        assert_like_host(device, twin.sample(5), expected)
    on_disk = pt.ReplayBuffer.load(tmp_path / "device", storage=pt.Disk(tmp_path / "folder"))
    assert_same(on_disk.sample(5), expected)


def test_a_checkpoint_loads_on_a_machine_without_its_device_or_torch(tmp_path, monkeypatch):
    buffer, path = twins("cpu")[0], tmp_path / "saved"
    buffer.extend({"x": [1.0, 2.0]}), buffer.save(path)
    edit(path, lambda manifest: manifest["buffer"]["storage"][0].update(device="cuda:99"))
    with pytest.warns(UserWarning, match=r"cuda:99.*tensors on the CPU") as caught:
        assert pt.ReplayBuffer.load(path).at([0, 1])["x"].equal(torch.tensor([1.0, 2.0]).double())
    assert caught[0].filename == __file__
    with pytest.raises(ValueError, match=r"cuda:99.*cannot be used"):
        pt.ReplayBuffer.load(path, storage=pt.Device("cuda:99"))
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "torch", None)
        with pytest.warns(UserWarning, match="NumPy arrays"):
            assert_same(pt.ReplayBuffer.load(path).at([0, 1])["x"], np.array([1.0, 2.0]))
        with pytest.raises(ImportError, match=r"pertools\[torch\]"):
            pt.ReplayBuffer(4, storage=pt.Device("cpu"))


def test_what_it_cannot_do_is_refused_by_name(tmp_path):
    for storage, message in [
        ([pt.Device("cpu"), pt.Frames()], "not combine with Frames"),
        ([pt.Disk(tmp_path / "folder"), pt.Device("cpu")], "not combine with Disk"),
        ([pt.Device("cpu"), pt.Device("meta")], "not combine with Device"),
        (pt.Device("gpu"), "'gpu'.* cannot be used"),
    ]:
        with pytest.raises(ValueError, match=message):
            pt.ReplayBuffer(4, storage=storage)
    assert not (tmp_path / "folder").exists()
    with pytest.raises(ValueError, match=r"needs 40,000.0 GB"):
        pt.ReplayBuffer(10**7, storage=pt.Device("cpu")).add(torch.zeros(10**6))
    with pytest.raises(TypeError, match="takes a name"):
        pt.Device(0)


@pytest.mark.parametrize(
    "odd",
    [
        lambda gray: gray[..., ::-1],
        lambda gray: gray[::-1],
        lambda gray: gray.astype(">i2"),
        lambda gray: np.broadcast_to(gray[:1], gray.shape),
        lambda gray: np.rec.fromarrays([gray.astype("i1"), gray])["f1"][:1, :1],
    ],
)
def test_arrays_that_torch_refuses_are_stored_as_in_memory(device, odd):
    images = odd(np.arange(12, dtype=np.int16).reshape(3, 4, 1))
    buffer = pt.ReplayBuffer(9, storage=pt.Device(device))
    buffer.add({"obs": images[0]})
    ids = buffer.extend({"obs": images})
    buffer.set(ids, {"obs": images})
    assert everything(device, buffer)["obs"].tolist() == [images[0].tolist(), *images.tolist()]


def test_each_use_of_the_tensors_waits_for_the_one_before_on_any_stream(monkeypatch):
    """CUDA's streams and events are mocks, and the tensors lie on the CPU."""
    log = []
    streams = {
        name: mock.Mock(wait_event=lambda event, name=name: log.append(f"{name} waits"), label=name)
        for name in ("actor", "learner")
    }
    event = mock.Mock(record=lambda stream: log.append(f"{stream.label} records"))

    def logged(name, call):
        def method(*arguments, **options):
            log.append(name)
            return call(*arguments, **options)

        return method

    class FakeCuda(str):
        type = "cuda"

    monkeypatch.setattr("pertools.storage.store.torch_device", lambda part: FakeCuda("cpu"))
    monkeypatch.setattr(torch.cuda, "Event", lambda: event)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: streams[current])
    monkeypatch.setattr(torch.Tensor, "record_stream", lambda tensor, stream: None)
    monkeypatch.setattr(torch, "zeros", logged("zeros", torch.zeros))
    for name in ("copy_", "index_select"):
        monkeypatch.setattr(torch.Tensor, name, logged(name, getattr(torch.Tensor, name)))
    current = "learner"
    buffer = pt.ReplayBuffer(4, storage=pt.Device(), example={"x": 0})
    current = "actor"
    buffer.add({"x": 0.5})  # This widens the field.
    current = "learner"
    assert buffer.sample(1).data["x"].tolist() == [0.5]
    assert log == [
        *("learner waits", "zeros", "learner records"),
        *("actor waits", "zeros", "copy_", "actor records"),
        *("actor waits", "copy_", "actor records"),
        *("learner waits", "index_select", "learner records"),
    ]


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_read_does_not_overtake_a_write_on_another_stream():
    buffer = pt.ReplayBuffer(4, storage=pt.Device(), example=np.zeros(8, np.float32))
    with torch.cuda.stream(torch.cuda.Stream()):
        ones = torch.ones(8, device="cuda")
        torch.cuda._sleep(10**9)
        buffer.add(ones)
    assert buffer.at(0).tolist() == [1] * 8
