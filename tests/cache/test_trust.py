"""The default cache lies where every local user can write."""

import os

import pytest

import libneuronxla
from cache.jobs import module
from localneuron import settings

NOBODY = 65534
as_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file to another user")


@pytest.fixture
def default(tmp_path, monkeypatch):
    monkeypatch.delenv("NEURON_COMPILE_CACHE_URL")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "home"))
    monkeypatch.setitem(vars(settings.COMPILE_CACHE_URL), "default", str(tmp_path / "shared"))
    return tmp_path / "shared"


def compile_square():
    libneuronxla.neuron_xla_compile(module(2), [], "stablehlo")


def give_away(paths):
    for path in paths:
        os.chown(path, NOBODY, NOBODY)


def test_ones_own_entries_are_used_whatever_the_umask(default, lookups):
    umask = os.umask(0)
    try:
        compile_square(), compile_square()
    finally:
        os.umask(umask)
    assert [lookup.is_hit for lookup in lookups] == [False, True]
    assert not [path for path in (default, *default.rglob("*")) if path.stat().st_mode & 0o022]


@pytest.mark.parametrize(
    "spoil",
    [
        lambda folder: folder.chmod(0o777),
        lambda folder: next(folder.rglob("model.neff")).chmod(0o666),
        pytest.param(lambda folder: give_away([folder, *folder.rglob("*")]), marks=as_root),
        pytest.param(lambda folder: give_away(folder.rglob("*")), marks=as_root),
        pytest.param(lambda folder: give_away(folder.rglob("model.*")), marks=as_root),
    ],
    ids=["open folder", "open file", "their folder", "their entries", "their files"],
)
@pytest.mark.parametrize("is_named", [False, True])
def test_what_others_control_is_used_only_in_a_named_folder(default, lookups, monkeypatch, spoil, is_named):
    compile_square()
    spoil(default)
    if is_named:
        monkeypatch.setenv("NEURON_COMPILE_CACHE_URL", str(default))
    compile_square(), compile_square()
    assert [lookup.is_hit for lookup in lookups] == [False, is_named, True]
