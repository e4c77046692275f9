import os
import shutil

import pytest

from localneuron.device import instance, ledger
from localneuron.errors import HostError
from localneuron.simulations import current_simulation

FOLDER = "inf2.xlarge-node0"


@pytest.fixture
def give_away(monkeypatch):
    """Make a path look like another user's."""
    if os.geteuid() == 0:
        return lambda path: os.lchown(path, 54321, 54321)
    return lambda path: monkeypatch.setattr(os, "geteuid", lambda: 54321)


def test_the_default_home_is_the_users_own(monkeypatch):
    monkeypatch.delenv("LOCALNEURON_HOME")
    assert instance.home_folder() == f"/tmp/localneuron-{os.geteuid()}"


def test_any_characters_may_name_the_home(env, tmp_path, worker):
    env(LOCALNEURON_HOME=tmp_path / "two words" / "é $(touch x)")
    current_simulation().acquire_cores()
    assert "not available" in worker().ask("take()")
    assert (tmp_path / "two words" / "é $(touch x)" / FOLDER).stat().st_mode & 0o777 == 0o700


def test_a_link_of_our_own_leads_to_the_same_instance(env, home, tmp_path, worker):
    current_simulation().acquire_cores()
    (tmp_path / "alias").symlink_to(home)
    env(LOCALNEURON_HOME=tmp_path / "alias")
    assert list(ledger.published_usage(current_simulation().core_table)) == [0, 1]
    assert "not available" in worker().ask("take()")


@pytest.mark.parametrize("entry", [FOLDER, f"{FOLDER}/cores"])
@pytest.mark.parametrize(
    "damage", ["garbage", "empty", "folder", "pipe", "symlink", "hard link", "no access"]
)
def test_damage_is_repaired(home, tmp_path, worker, entry, damage):
    bystander = tmp_path / "bystander"
    bystander.write_text("untouched")
    path = home / entry
    path.parent.mkdir(parents=True)
    {
        "garbage": lambda: path.write_bytes(b"\xff" * 9999),
        "empty": path.touch,
        "folder": lambda: (path / "inner").mkdir(parents=True),
        "pipe": lambda: os.mkfifo(path),
        "symlink": lambda: path.symlink_to(bystander),
        "hard link": lambda: path.hardlink_to(bystander),
        "no access": lambda: path.touch(mode=0),
    }[damage]()
    assert ledger.free_bytes(current_simulation().acquire_cores()[0]) == 2**34 - ledger.FIXED_CODE_BYTES
    assert "not available" in worker().ask("take()")
    assert bystander.read_text() == "untouched"


def test_deleting_the_home_does_not_free_cores_in_use(env, home, worker):
    env(NEURON_RT_NUM_CORES=1)
    first = worker()
    first.ask("book(1000)")
    shutil.rmtree(home)
    assert [core.id for core in current_simulation().acquire_cores()] == [1]
    assert ledger.published_usage(current_simulation().core_table)[0][ledger.Category.TENSORS] == 1000

    first.kill()
    second = worker()
    assert second.ask("take()") == [0]
    second.kill()
    current_simulation().cores.release()
    current_simulation().acquire_cores()
    assert (home / FOLDER / "cores").is_file()
    assert worker().ask("take()") == [1]


@pytest.mark.parametrize("entry", [".", FOLDER, f"{FOLDER}/cores"])
def test_another_users_state_is_refused(home, give_away, entry):
    (home / FOLDER).mkdir(parents=True)
    (home / FOLDER / "cores").touch()
    give_away(home / entry)
    with pytest.raises(HostError, match=r"(?s)belongs to another user.*LOCALNEURON_HOME"):
        current_simulation().acquire_cores()
    assert (home / FOLDER / "cores").read_bytes() == b""


@pytest.mark.parametrize("below", ["", "deeper"])
def test_another_users_link_is_not_followed(env, home, tmp_path, give_away, below):
    (tmp_path / "target").mkdir()
    home.symlink_to(tmp_path / "target")
    give_away(home)
    env(LOCALNEURON_HOME=home / below)
    with pytest.raises(HostError, match="belongs to another user"):
        current_simulation().acquire_cores()
    assert list((tmp_path / "target").iterdir()) == []


def test_a_home_that_is_a_file_is_left_alone(home):
    home.write_text("mine")
    with pytest.raises(HostError, match=r"(?s)Not a directory.*LOCALNEURON_HOME"):
        current_simulation().acquire_cores()
    assert home.read_text() == "mine"
