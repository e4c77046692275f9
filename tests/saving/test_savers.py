"""Every saver, against a kill at each step, a full disk and a second writer."""

import errno
import fcntl
import itertools
import os
import resource
import shutil
import stat
from contextlib import contextmanager

import pytest
import torch

import neuronx_distributed as nxd
from localneuron.errors import HostError
from neuronx_distributed_inference.modules import checkpoint
from saving.savers import SAVERS, numbers, weights

STEPS = ("fsync", "link", "mkdir", "open", "rename", "replace", "rmdir", "symlink", "unlink")
pytestmark = pytest.mark.filterwarnings("ignore:`torch.jit.*deprecated")

SLOW = ("NxD Inference", "transformers-neuronx", "save_pretrained_split")


@pytest.fixture(params=SAVERS)
def saver(request, alone):
    return SAVERS[request.param]


@pytest.fixture
def stride(request, scale):
    """The usual run repeats a whole save at only some of the steps."""
    return 1 if scale > 1 else 23 if request.node.callspec.params["saver"] in SLOW else 9


@pytest.fixture
def folder(saver, tmp_path):
    """It holds a save of 1, and a file of the user's."""
    (folder := tmp_path / "saved").mkdir()
    (folder / "notes.txt").write_text("mine")
    saver.save(folder, 1)
    return folder


@contextmanager
def before_each_step(action):
    """Call `action` with the name of each call that changes the file system, but not of its own calls."""
    busy = []

    def watched(name, real):
        def call(*args, **options):
            if not busy:
                busy.append(name)
                try:
                    action(name)
                finally:
                    busy.clear()
            return real(*args, **options)

        return call

    with pytest.MonkeyPatch.context() as patch:
        for name in STEPS:
            patch.setattr(os, name, watched(name, getattr(os, name)))
        yield


def assert_tidy(folder):
    assert (folder / "notes.txt").read_text() == "mine"
    assert not [path for path in folder.rglob("*") if path.is_symlink() or path.name.startswith(".")]


def test_a_kill_at_any_step_leaves_one_whole_save_and_the_next_tidies_up(saver, folder, tmp_path, stride):
    # A copy of the folder is what a kill would leave: the same files, and nobody's locks.
    copies = []
    with before_each_step(
        lambda _: copies.append(shutil.copytree(folder, tmp_path / str(len(copies)), True))
    ):
        saver.save(folder, 2)
    found = [saver.load(each) for each in (*copies, folder)]
    assert [values for values, _ in itertools.groupby(found)] == [{1}, {2}]
    for copy in copies[::stride]:
        saver.save(copy, 1)
        assert saver.load(copy) == {1}
        assert_tidy(copy)


def test_a_full_disk_is_named_and_leaves_the_old_save(saver, folder):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    saver.save(shutil.copytree(folder, folder.with_name("warm")), 2)  # Whatever it prepares needs room too.
    with pytest.raises(HostError, match=f"(?s)Cannot write {folder}.*the disk is full") as caught:
        resource.setrlimit(resource.RLIMIT_FSIZE, (64, limits[1]))
        try:
            saver.save(folder, 2)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert saver.load(folder) == {1} and ".partial" not in caught.value.text
    assert_tidy(folder)


def test_a_disk_that_fills_at_any_step_leaves_one_whole_save(saver, folder, stride):
    for failing in itertools.count(0, stride):
        steps = itertools.count()

        def fill(name, steps=steps, failing=failing):
            if next(steps) >= failing and name not in ("unlink", "rmdir", "open"):
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

        try:
            with before_each_step(fill):
                saver.save(folder, 2)
            break
        except HostError as error:
            assert "the disk is full" in str(error) and saver.load(folder) in ({1}, {2})
    assert failing and saver.load(folder) == {2}
    assert_tidy(folder)


def is_taken(folder):
    fd = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        return False
    except BlockingIOError:
        return True
    finally:
        os.close(fd)


def test_a_second_writer_at_any_step_spoils_neither_save(saver, folder, stride):
    steps, found = itertools.count(), []

    def interrupt(name):
        # While the first has its turn at renaming, the second would wait for it.
        if (
            (name == "fsync" or next(steps) % stride == 0)
            and len(found) < 100 // stride
            and not is_taken(folder)
        ):
            saver.save(folder, 1)
            found.append(saver.load(folder))

    with before_each_step(interrupt):
        saver.save(folder, 2)
    assert found and all(values == {1} for values in found) and saver.load(folder) in ({1}, {2})
    assert_tidy(folder)


def test_permissions_are_kept(saver, folder):
    for path in filter(os.path.isfile, folder.rglob("*")):
        path.chmod(0o640)
    saver.save(folder, 1)
    assert {stat.S_IMODE(path.stat().st_mode) for path in folder.rglob("*") if path.is_file()} == {0o640}


def test_a_url_makes_no_local_folder(saver, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(OSError, match="it is a URL"):
        saver.save("gs://bucket/model", 1)
    assert not os.listdir()


def test_shards_are_as_private_as_the_file_that_they_replace(tmp_path):
    checkpoint.save_state_dict_safetensors(weights(1), tmp_path)
    (tmp_path / "model.safetensors").chmod(0o600)
    checkpoint.save_state_dict_safetensors(weights(2), tmp_path, 32)
    assert [stat.S_IMODE(path.stat().st_mode) for path in tmp_path.iterdir()] == [0o600] * 3


def test_a_read_only_file_is_not_replaced(saver, folder, monkeypatch):
    monkeypatch.setattr(os, "access", lambda *_, **__: False)  # To root, nothing is read-only.
    with pytest.raises(HostError, match="is read-only"):
        saver.save(folder, 1)
    assert_tidy(folder)


def test_a_file_system_without_links_is_saved_to(tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EPERM, os.strerror(errno.EPERM))

    monkeypatch.setattr(os, "link", refuse)
    for value in (1, 2):
        checkpoint.save_state_dict_safetensors(weights(value, 4 - value), tmp_path, 32)
    assert numbers(checkpoint.load_state_dict(tmp_path)) == {2} and len(os.listdir(tmp_path)) == 3


def test_a_load_that_a_save_overtakes_starts_again(tmp_path, monkeypatch):
    checkpoint.save_state_dict_safetensors(weights(1), tmp_path, 32)
    clone = torch.Tensor.clone

    def overtaken(x):
        monkeypatch.undo()
        checkpoint.save_state_dict_safetensors(weights(2), tmp_path, 32)
        return clone(x)

    monkeypatch.setattr(torch.Tensor, "clone", overtaken)
    assert numbers(checkpoint.load_state_dict(tmp_path)) == {2}


def test_a_file_and_a_folder_take_each_others_place(alone, tmp_path):
    for value, is_xser in enumerate((False, True, False)):
        nxd.parallel_layers.save(weights(value), tmp_path, save_xser=is_xser)
        assert numbers(nxd.parallel_layers.load(tmp_path, load_xser=is_xser)) == {value}
    assert os.listdir(tmp_path) == ["tp_rank_00_pp_rank_00"]
