"""Predicted latencies against those that AWS has published for Trn1, and the files that profiles leave."""

import json

import numpy as np
import pytest

import neuronxcc.nki.language as nl
import neuronxcc.nki.typing as nt
from localneuron.errors import DeviceWarning, NotBuiltError
from neuronxcc import nki
from nki_kernels import subjects
from nki_kernels.tiles import close, normal
from support import command, execute


def result_of(kernel, *arguments, **keywords):
    timed = nki.benchmark(warmup=5, iters=10)(kernel)
    timed(*arguments, **keywords)
    return timed.benchmark_result


def microseconds(kernel, *arguments, **keywords):
    return result_of(kernel, *arguments, **keywords).nc_latency.get_latency_percentile(99)


def assert_near(predicted, published):
    assert all(0.7 < ours / theirs < 1.4 for ours, theirs in zip(predicted, published, strict=True)), (
        predicted
    )
    assert np.argsort(predicted).tolist() == np.argsort(published).tolist()


@pytest.mark.parametrize("share", [4, pytest.param(1, marks=pytest.mark.exhaustive)])
def test_matmuls(share):
    """Each is a repetition along the columns, so a share of those takes that share of the time."""
    operands = nt.tensor[[8192, 4096], nl.bfloat16], nt.tensor([8192, 8192 // share], nl.bfloat16)
    versions = [subjects.matmul_reloading], [subjects.matmul_in_strips, 1], [subjects.matmul_in_strips, 2]
    results = [
        result_of(kernel, *operands, *rest) for kernel, *rest in (*versions, [subjects.matmul_in_blocks])
    ]
    assert_near([result.nc_latency.seconds * share * 1e3 for result in results], [51.80, 42.96, 22.07, 6.97])
    assert [result.timeline.bottleneck for result in results] == ["dma", "dma", "dma", "tensor"]


def scan_microseconds(channels, length, **options):
    shapes = (channels, length), (channels, length), (channels, 16), (16, length), (16, length)
    return microseconds(
        subjects.selective_scan, *(nt.tensor[shape, np.float32] for shape in shapes), **options
    )


def test_mamba():
    """The published kernels have 4,096 channels, and repeat their work for each 128 of them."""
    versions = [(512, {"reloads": True}), (512, {}), (2048, {}), (2048, {"chunk": 512})]
    predicted = [scan_microseconds(512, length, **options) for length, options in versions]
    with pytest.warns(DeviceWarning, match="do not fit in SBUF"):
        predicted.append(scan_microseconds(512, 8192))
    assert_near([8 * time for time in predicted], [2340, 1610, 8900, 6600, 52200])


def test_layer_norm():
    arguments = [nt.tensor[shape, np.float32] for shape in ([4096, 8192], [8192], [8192])]
    assert_near([microseconds(subjects.layer_norm, *arguments, fast) for fast in (False, True)], [2311, 1969])


@nki.jit
def window_sums(x, side):
    """Load each window into one tile, so that the time is that of many small transfers."""
    channels, height, width = x.shape
    out = nl.ndarray((channels, height // side, width // side), x.dtype, buffer=nl.shared_hbm)
    for c in nl.affine_range(0, channels, 128):
        window, sums = nl.ndarray((128, side, side), x.dtype), nl.ndarray((128, *out.shape[1:]), x.dtype)
        for i, j in np.ndindex(*out.shape[1:]):
            window[...] = nl.load(x[c : c + 128, nl.ds(i * side, side), nl.ds(j * side, side)])
            sums[:, i, j] = nl.sum(window, axis=[1, 2])
        nl.store(out[c : c + 128], sums)
    return out


def test_pooling_is_bound_by_the_number_of_transfers_or_of_their_runs():
    cases = (28, 4), (56, 8), (28, 2)
    predicted = [microseconds(window_sums, nt.tensor[[256, n, n], np.float32], side) for n, side in cases]
    assert_near(predicted, [109, 152, 327])


@nki.jit
def exponential(x):
    out, rows = nl.ndarray(x.shape, x.dtype, buffer=nl.shared_hbm), nl.ds(nl.program_id(0) * 128, 128)
    nl.store(out[rows], nl.exp(nl.load(x[rows])))
    return out


def test_two_cores_halve_the_time_on_trn2_alone(monkeypatch):
    x = nt.tensor[[8192, 4096], np.float32]
    with pytest.warns(DeviceWarning, match="asks for 2 physical cores"):
        assert microseconds(exponential[nl.nc(2) * 32], x) == microseconds(exponential[64], x)
    monkeypatch.setenv("LOCALNEURON_INSTANCE", "trn2.48xlarge")
    for grid in (nl.nc(2) * 32, nl.spmd_dim(32, nl.nc(2))):
        assert 0.45 < microseconds(exponential[grid], x) / microseconds(exponential[64], x) < 0.6


def test_a_large_grid_is_sampled(monkeypatch, tmp_path):
    x = nt.tensor[[128 * 200, 2048], np.float32]
    whole = microseconds(exponential[200], x)
    monkeypatch.setattr("localneuron.frontends.nki.standalone._MOST_TIMED", 150)
    timed = nki.benchmark(exponential, save_neff_name=tmp_path / "file.neff")
    assert timed[200](x).shape == x.shape
    assert timed.benchmark_result.nc_latency.get_latency_percentile(50) == pytest.approx(whole, rel=0.05)
    with pytest.raises(NotBuiltError, match="only a sample"):
        execute((tmp_path / "file.neff").read_bytes(), np.zeros(x.shape, np.float32))


def test_the_report_and_the_profile_name_the_bottleneck_and_its_lines(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    xt, y = normal(512, 128), normal(512, 512)
    timed = nki.benchmark(save_neff_name="file.neff", save_trace_name="profile.ntff")(
        subjects.matmul_reloading
    )
    timed(xt, y)
    report, latency = capsys.readouterr().out, timed.benchmark_result.nc_latency
    assert f"p50 = {latency.get_latency_percentile(50)}us" in report and "Predicted for trn1" in report
    assert "Bottleneck: dma" in report and "right = nl.load(" in report
    with pytest.raises(ValueError, match="available ones"):
        latency.get_latency_percentile(75)
    close(execute((tmp_path / "file.neff").read_bytes(), xt, y)[0], xt.T @ y, 1e-4)

    viewed = command(
        *"neuron-profile view -n file.neff -s profile.ntff --output-format json --output-file p.json".split(),
        cwd=tmp_path,
    )
    assert viewed.returncode == 0, viewed.stderr
    profile = json.loads((tmp_path / "p.json").read_text())
    products = [row for row in profile["instruction"] if row["opcode"] == "MATMUL"]
    assert len(products) == 4 and all("subjects.py:" in row["nki_source_location"] for row in products)
    assert profile["summary"][0]["bottleneck"].lower() == "dma"


def test_profile_writes_each_nth_execution(tmp_path):
    x = nt.tensor[[128, 64], np.float32]
    nki.profile(working_directory=tmp_path / "new", profile_nth=2, num_execs=5)(exponential)(x)
    assert sorted(path.name for path in tmp_path.rglob("*.*")) == [
        "file.neff",
        *(f"profile_exec_{n}.{kind}" for n in (2, 4) for kind in ("json", "ntff")),
    ]
    with pytest.raises(ValueError, match="absolute path"):
        nki.profile(exponential, working_directory="here")(x)


def test_baremetal_keeps_its_artifacts_only_in_an_empty_folder(tmp_path):
    kernel, x = nki.baremetal(exponential, artifacts_dir=tmp_path), normal(128, 4)
    close(kernel(x), np.exp(x))
    with pytest.raises(RuntimeError, match="is not empty"):
        kernel(x)
    with pytest.raises(TypeError, match="without data"):
        exponential(nt.tensor[[128, 4], np.float32])


@pytest.mark.parametrize("overwrite", [False, True])
def test_a_profile_keeps_an_earlier_one_unless_told_to_overwrite(tmp_path, overwrite):
    (tmp_path / "profile.ntff").write_bytes(b"earlier")
    nki.profile(exponential, working_directory=tmp_path, overwrite=overwrite)(np.ones((128, 8), np.float32))
    kept = [path.name for path in tmp_path.glob("profile.*") if path.read_bytes() == b"earlier"]
    assert kept == ([] if overwrite else ["profile.ntff.1"]) and (tmp_path / "profile.ntff").exists()
