import sys
from pathlib import Path

import pytest

import pertools as pt
from pertools import record
from pertools.support.checks import cgroup_limits
from pertools.support.files import atomic_write, check_free_folder
from pertools.support.imports import find_imported, import_object, import_path


@pytest.mark.parametrize(
    ("groups", "files"),
    [
        ("0::/", {"memory.max": 5}),
        ("0::/job/step", {"job/memory.max": 5, "job/step/memory.max": "max"}),
        ("0::/job/step", {"job/memory.max": 9, "job/step/memory.max": 5, "other/memory.max": 1}),
        ("3:cpu:/\n2:memory:/job/step\n0::/", {"memory/job/memory.limit_in_bytes": 5}),
        ("2:blkio,memory:/docker/unseen", {"memory/memory.limit_in_bytes": 5}),
    ],
)
def test_the_tightest_control_group_holds(tmp_path, groups, files):
    files = {f"sys/fs/cgroup/{name}": limit for name, limit in files.items()}
    for name, content in {**files, "proc/self/cgroup": groups}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    assert min(cgroup_limits(tmp_path)) == 5
    assert list(cgroup_limits(tmp_path / "no-linux")) == []


@pytest.mark.parametrize("durable", [True, False])
def test_a_failed_write_leaves_the_old_file_and_nothing_else(tmp_path, durable):
    with atomic_write(tmp_path / "file", durable=durable) as file:
        file.write(b"old")
    with pytest.raises(KeyError), atomic_write(tmp_path / "file", durable=durable) as file:
        file.write(b"new")
        raise KeyError
    assert [(path.name, path.read_bytes()) for path in tmp_path.iterdir()] == [("file", b"old")]


def test_a_folder_with_a_strangers_file_is_refused(tmp_path):
    (tmp_path / ".DS_Store").touch()
    (tmp_path / "part-1").touch()
    check_free_folder(tmp_path, "test", ours=r"part-\d")
    with pytest.raises(ValueError, match="such as 'part-1'"):
        check_free_folder(tmp_path, "test")
    with pytest.raises(ValueError, match="is a file"):
        check_free_folder(tmp_path / "part-1", "test")


def test_only_import_object_imports(tmp_path, monkeypatch):
    (tmp_path / "looked_up.py").write_text("class Outer:\n    class Inner: pass")
    monkeypatch.syspath_prepend(tmp_path)
    path = "looked_up:Outer.Inner"
    assert find_imported(path) is None
    assert import_path(import_object(path)) == import_path(find_imported(path)) == path
    with pytest.raises(ValueError, match="did you mean 'Outer'"):
        import_object("looked_up:outer")
    del sys.modules["looked_up"]


@pytest.mark.parametrize("kind", [str, Path])
@pytest.mark.parametrize(
    "use",
    [
        pt.Disk,
        pt.ReplayBuffer.load,
        record.load,
        lambda path: pt.ReplayBuffer(4).save(path),
        lambda path: pt.Recorder(folder=path),
        lambda path: pt.Recorder().report(path),
    ],
)
def test_a_url_is_refused_and_makes_no_local_folder(use, kind, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ValueError, match="is a URL"):
        use(kind("gs://bucket/run"))
    assert not list(tmp_path.iterdir())
