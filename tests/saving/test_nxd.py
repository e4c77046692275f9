"""What NxD's checkpoints may delete, and those in S3."""

# ruff: noqa: F811

import itertools
import math
import os
import shutil
import sys
from pathlib import Path

import pytest

import neuronx_distributed as nxd
from localneuron.compiler.cache import s3
from localneuron.errors import InputError
from localneuron.libraries.nxd.checkpoints import bucket as s3_checkpoints
from localneuron.libraries.nxd.checkpoints import folder
from localneuron.libraries.nxd_training import config
from localneuron.libraries.nxd_training.experiment import Experiment
from mock_s3 import bucket, keys, port  # noqa: F401
from saving.savers import load_nxd, save_nxd, weights
from support import command

pytestmark = pytest.mark.usefixtures("alone")


def end_job():
    """Give up the leases in S3, as a process does at its exit."""
    while s3_checkpoints._leases:
        s3_checkpoints._leases.popitem()[1][1]()


@pytest.fixture(autouse=True)
def job_ends(monkeypatch):
    yield
    end_job()


def test_pruning_deletes_only_our_own_files_that_nothing_points_at(tmp_path):
    for name in ("tokenized/done", "tokenized/train.bin", "of_the_sdk/checkpoint", "of_the_sdk/done"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("1")
    for step in range(3):
        save_nxd(tmp_path, step, f"step_{step}")
    shutil.copytree(tmp_path / "step_0", tmp_path / "copy")
    (tmp_path / "step_1/results.json").write_text("{}")
    (tmp_path / "best").symlink_to("step_2")
    for step in (3, 4, 5):
        save_nxd(tmp_path, step, f"step_{step}", num_kept_ckpts=2)
        (tmp_path / "latest").unlink(missing_ok=True)
        (tmp_path / "latest").symlink_to(f"step_{step}")
    kept = "best copy latest of_the_sdk step_1 step_2 step_4 step_5 tokenized"
    assert sorted(os.listdir(tmp_path)) == kept.split() and os.listdir(tmp_path / "step_1") == [
        "results.json"
    ]
    assert [load_nxd(tmp_path, tag) for tag in (None, "latest", "best", "copy")] == [{5}, {5}, {2}, {0}]


def test_a_save_replaces_a_link_to_another_checkpoint_and_follows_one_to_another_disk(tmp_path):
    save_nxd(root := tmp_path / "ck", 1, "first")
    for folder_ in ("disk", "resumed", "ck/second"):
        (tmp_path / folder_).mkdir()
    links = {"ck/latest": "first", "resumed/first": "../ck/first", "ck/second/model": "../first/model"}
    for link, target in (links | {"ck/big": "../disk"}).items():
        (tmp_path / link).symlink_to(target)
    for value, tag in enumerate(("latest", "second", "big", "big"), 2):
        save_nxd(root, value, tag)
    save_nxd(tmp_path / "resumed", 6, "first")
    assert [load_nxd(root, tag) for tag in ("first", "latest", "second", "big")] == [{1}, {2}, {3}, {5}]
    assert (load_nxd(tmp_path, "disk"), load_nxd(tmp_path / "resumed", "first")) == ({5}, {6})


def test_a_folder_with_only_a_file_named_done_is_no_checkpoint(tmp_path):
    (tmp_path / "data").mkdir()
    (tmp_path / "data/done").touch()
    assert not nxd.has_checkpoint(tmp_path)


def test_a_living_jobs_newest_checkpoint_is_kept(tmp_path, monkeypatch):
    save_nxd(tmp_path, 1, "job_a")
    with monkeypatch.context() as patch:
        patch.setattr(folder, "_newest", {})  # As in another process.
        save_nxd(tmp_path, 2, "job_b", num_kept_ckpts=1)
    assert sorted(os.listdir(tmp_path)) == ["job_a", "job_b"]
    save_nxd(tmp_path, 3, "later", num_kept_ckpts=1)
    assert os.listdir(tmp_path) == ["later"]


@pytest.mark.parametrize(("tag", "expected"), [("first", 2), ("second", 1)])
def test_a_load_is_whole_though_another_job_saves_and_prunes_meanwhile(tmp_path, tag, expected):
    class Model:
        def load_state_dict(self, state, strict):
            self.value = state["w0"][0].item()
            if not vars(self).setdefault("has_saved", False):
                self.has_saved = True
                save_nxd(tmp_path, 2, tag, num_kept_ckpts=1)

    save_nxd(tmp_path, 1, "first")
    content = nxd.load_checkpoint(tmp_path, None, model := Model(), optimizer := {})
    assert content == model.value == optimizer["w0"][0] == expected


def test_a_link_in_a_folder_above_keeps_a_checkpoint(tmp_path):
    save_nxd(tmp_path / "run/ck", 1, "a")
    (tmp_path / "run/best").symlink_to("ck/a")
    save_nxd(tmp_path / "run/ck", 2, "b")
    (tmp_path / "weights").symlink_to("run/ck/b/model")
    for value, tag in ((3, "c"), (4, "d")):
        save_nxd(tmp_path / "run/ck", value, tag, num_kept_ckpts=1)
    assert sorted(os.listdir(tmp_path / "run/ck")) == ["a", "b", "d"]


@pytest.fixture(params=["folder", "s3"])
def location(request, tmp_path):
    return f"s3://{request.getfixturevalue('bucket').name}" if request.param == "s3" else str(tmp_path / "ck")


def test_tags_with_slashes_are_found_and_pruned_but_another_runs_folder_is_not(location):
    save_nxd(f"{location}/other", 9, "step")
    assert not nxd.has_checkpoint(location)
    for step in (1, 2):
        save_nxd(location, step, f"epoch_{step}/step", num_kept_ckpts=1)
    assert nxd.has_checkpoint(location) and load_nxd(location) == {2}
    with pytest.raises(FileNotFoundError, match=r"whole checkpoints are epoch_2/step\b"):
        load_nxd(location, "epoch_1/step")
    assert load_nxd(f"{location}/other") == {9} and not Path(location, "epoch_1").exists()


def test_a_model_is_never_loaded_with_an_earlier_saves_parts(location):
    save_nxd(location, 1, "last")
    nxd.save_checkpoint(location, "last", weights(2, 1))
    with pytest.raises(InputError, match="mixes two saves"):
        load_nxd(location)
    with pytest.warns(match="user content .* is left out"):
        assert nxd.load_checkpoint(location, "last", model := {}) is None
    with pytest.warns(match="optim is from an earlier save"):
        assert nxd.load_checkpoint(location, "last", optimizer=(optimizer := {})) == 1
    assert (model["w0"][0], optimizer["w0"][0]) == (2, 1)


@pytest.mark.parametrize("order", list(itertools.permutations(["model", "optimizer", "user_content"])))
def test_one_state_may_be_saved_in_several_calls(tmp_path, order):
    for step in (1, 2):
        for part in order:
            nxd.save_checkpoint(tmp_path, "last", **{part: step if part == "user_content" else weights(step)})
        assert load_nxd(tmp_path) == {step}


def test_in_s3_too_a_living_jobs_newest_checkpoint_is_kept(bucket, monkeypatch):
    save_nxd(url := f"s3://{bucket.name}", 1, "job_a")
    with monkeypatch.context() as patch:
        patch.setattr(s3_checkpoints, "_leases", {})  # As in another process.
        save_nxd(url, 2, "job_b", num_kept_ckpts=1)
        end_job()
    assert load_nxd(url, "job_a") == {1}
    save_nxd(url, 3, "later", num_kept_ckpts=1)
    assert {key.partition("/")[0] for key in keys(bucket)} == {"later"}


LOSSES = [3.0, 1.0, math.nan, 2.0, 5.0, 4.0]


@pytest.mark.parametrize(
    ("options", "steps"),
    [
        ("monitor=val_loss mode=min", [2, 4]),
        ("monitor=val_loss mode=max", [5, 6]),
        ("monitor=val_loss save_last=true", [2, 4, 6]),
        ("monitor=reduced_train_loss mode=max", [2, 4]),
        ("monitor=step mode=max", [5, 6]),
        ("monitor=step mode=min", [1, 2]),
    ],
)
def test_save_top_k_keeps_the_best_also_across_resumes(tmp_path, options, steps):
    words = f"save_top_k=2 every_n_train_steps=1 save_last=false {options}".split()
    words = [f"exp_manager.checkpoint_callback_params.{word}" for word in words]
    words += [f"exp_manager.explicit_log_dir={tmp_path}", "exp_manager.create_tensorboard_logger=false"]
    chosen = config.read(Path(__file__).parents[1] / "large_training/llama.yaml", words)
    for step, loss in enumerate(LOSSES, 1):
        (experiment := Experiment(chosen)).log(step, {"val_loss": loss})
        experiment.save(step, step == 6, weights(step), None, None, {"reduced_train_loss": -loss})
    saved = tmp_path / "checkpoints"
    assert sorted(nxd.load_checkpoint(saved, tag)["global_step"] for tag in os.listdir(saved)) == steps


def test_checkpoints_in_s3_have_nxds_keys_and_are_pruned(bucket, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    url = f"s3://{bucket.name}/run"
    for key in ("run/data/done", "run/step_1/results.json"):
        bucket.put_object(Key=key, Body=b"")
    assert not nxd.has_checkpoint(url)
    for step in (1, 2):
        save_nxd(url, step, f"step_{step}", num_kept_ckpts=1, use_xser=step == 1)
        assert load_nxd(url) == {step}
    end_job()
    rank = "dp_rank_00_tp_rank_00_pp_rank_00.pt"
    ours = [
        f"step_2/{name}"
        for name in ("checkpoint", "done", f"model/{rank}", f"optim/{rank}", "user_content.pt")
    ]
    assert keys(bucket) == [f"run/{name}" for name in ("data/done", "step_1/results.json", *ours)]
    with pytest.raises(FileNotFoundError, match="whole checkpoints are step_2"):
        load_nxd(url, "step_1")
    with monkeypatch.context() as patch, pytest.warns(match="No checkpoint is written"):
        patch.setenv("NXD_CPU_MODE", "0")
        patch.setenv("NEURON_EXTRACT_GRAPHS_ONLY", "1")
        save_nxd(url, 0, "step_2")
        assert load_nxd(url) == {0}
    assert load_nxd(url) == {2} and not os.listdir()


class Killed(BaseException):
    pass


@pytest.mark.parametrize("stride", [7, pytest.param(1, marks=pytest.mark.exhaustive)])
def test_a_save_to_s3_that_dies_at_any_request_leaves_one_whole_save(bucket, monkeypatch, stride):
    url, found = f"s3://{bucket.name}", []
    save_nxd(url, 1, "last")
    tidy = keys(bucket)
    for fatal in itertools.count(stride - 1, stride):
        requests = itertools.count()

        def mortal(real, requests=requests, fatal=fatal):
            def call(store, *args):
                if not str(args[0]).endswith("lock") and next(requests) >= fatal:  # A lease would lapse.
                    raise Killed
                return real(store, *args)

            return call

        with monkeypatch.context() as patch:
            for name in ("write", "upload", "copy", "remove"):
                patch.setattr(s3.S3Store, name, mortal(getattr(s3.S3Store, name)))
            try:
                save_nxd(url, 2, "last")
                break
            except Killed:
                found.append(load_nxd(url))
        save_nxd(url, 1, "last")
        assert keys(bucket) == tidy
    assert load_nxd(url) == {2}
    assert found and all(values in ({1}, {2}) for values in found)


@pytest.mark.exhaustive
def test_two_ranks_save_together_fail_together_and_share_a_dry_runs_files(bucket, tmp_path, monkeypatch):
    monkeypatch.delenv("NXD_CPU_MODE")
    words = [sys.executable, Path(__file__).with_name("ranks.py"), "run", f"s3://{bucket.name}"]
    states = []
    for start in (["python", *words[1:]], ["localneuron", "check", "--dry", "--", *words]):
        result = command(*start, cwd=tmp_path, NEURONCORE_NUM_DEVICES="2")
        assert result.stdout.count(" ended") == 2, result.stderr
        states.append(
            (keys(bucket), {path: path.is_dir() or path.read_bytes() for path in tmp_path.rglob("*")})
        )
    assert states[0] == states[1] and os.listdir(tmp_path / "run") == ["real"]
