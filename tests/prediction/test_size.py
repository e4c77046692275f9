"""`localneuron size`, against the manual's sums and AWS's published measurements."""

import json
from dataclasses import replace

import pytest

import localneuron
from localneuron.analysis.prediction import options_for
from localneuron.analysis.prices import read_prices
from localneuron.analysis.sizing import Job, precision_named
from localneuron.cli.main import main
from localneuron.compiler.cost import Machine, estimate
from localneuron.libraries.decoder import graphs
from localneuron.libraries.decoder.config import read_config
from localneuron.targets.instances import INSTANCE_TYPES
from support import command

GiB = 2**30
KEYS = "num_hidden_layers hidden_size num_attention_heads num_key_value_heads intermediate_size vocab_size"


def llama(*sizes):
    return {"model_type": "llama", **dict(zip(KEYS.split(), sizes, strict=True))}


LLAMA_7B, LLAMA_405B = llama(32, 4096, 32, 32, 11008, 32000), llama(126, 16384, 128, 8, 53248, 128256)


def test_the_manuals_worked_example_needs_24_cores():
    opt_66b = {"n_vocab": 50257, "n_ctx": 2048, "n_embd": 9216, "n_head": 72, "n_layer": 64}
    rows = localneuron.size(opt_66b, batch_size=16, seq_len=2048, dtype="bf16", instances="inf2.48xlarge")
    assert [row.tp_degree for row in rows if row.fits] == [24]
    assert sorted(row["tp_degree"] for row in rows) == [1, 2, 4, 8, 12, 16, 24]
    assert rows[0].hbm_categories["kv_cache"] * 24 == 72 * GiB
    # The manual counts the layers alone. The embedding and the head are split; each core has the positions.
    others = (2 * 50257 + 24 * 2048) * 9216 * 2
    assert rows[0].hbm_categories["weights"] * 24 == pytest.approx(121.5 * GiB + others, rel=0.005)


def test_405b_is_sized_by_the_command_from_shapes_alone(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA_405B))
    (tmp_path / "prices.csv").write_text("instance,usd_per_hour\ntrn2.48xlarge,36\n")
    options = "--seq-len 4096 --instance trn1.32xlarge --instance trn2.48xlarge"
    options += " --prices prices.csv --json rows.json"
    result = command("localneuron", "size", ".", *options.split(), cwd=tmp_path)
    assert "Cheapest for each token: trn2.48xlarge at TP 64" in result.stdout, result.stderr
    assert "Too large for trn1.32xlarge at TP 1, 2, 8, 16, 32" in result.stdout
    best, *others = json.loads((tmp_path / "rows.json").read_text())["rows"]
    assert not any(row["fits"] for row in others)
    assert best["cost_per_million"] == pytest.approx(36 / 3600 * best["tpot_ms"] * 1e3)
    # Each of the 64 cores has a copy of one of the 8 key-value heads.
    assert best["hbm_categories"]["kv_cache"] == 126 * 2 * 4096 * 128 * 2
    assert best["hbm_categories"]["weights"] * 64 == pytest.approx(
        2 * (405.85e9 + 126 * 56 * 256 * 16384), rel=0.01
    )


def test_a_tensor_of_4_gib_fits_only_once_it_is_sharded(tmp_path, capsys):
    (tmp_path / "config.json").write_text(
        json.dumps(llama(2, 4096, 32, 8, 4096, 2**19))
    )  # A 4 GiB embedding.
    assert main(["size", str(tmp_path), "--seq-len", "128", "--instance", "inf2.xlarge"]) == 0
    output = capsys.readouterr().out
    assert "Refused on inf2.xlarge at TP 1: The compiler refuses a tensor of 4 GiB or more" in output
    assert "Cheapest for each token: inf2.xlarge at TP 2" in output and "TTFT ms" in output


@pytest.mark.exhaustive
def test_tenfold_405b_fits_nowhere_and_is_still_counted():
    rows = localneuron.size(LLAMA_405B | {"num_hidden_layers": 1260}, 1, 40960, instances="trn2.48xlarge")
    (widest,) = (row for row in rows if row.tp_degree == 64)
    assert not any(row.fits for row in rows)
    assert widest.hbm_categories["kv_cache"] == 1260 * 2 * 40960 * 128 * 2


def test_published_times_lie_in_the_range():
    rows = localneuron.size(LLAMA_7B, 1, 8192, "fp16", prompt_len=128, instances="trn1.32xlarge")
    (row,) = (row for row in rows if row.tp_degree == 32)
    assert (
        row.ttft_range_ms[0] < 13.324 < row.ttft_range_ms[1]
        and row.tpot_range_ms[0] < 6.7 < row.tpot_range_ms[1]
    )
    costs = [row.cost_per_million for row in rows if row.fits]
    assert costs == sorted(costs) and len(costs) == 4


def test_training_fits_where_aws_trains_it():
    rows = localneuron.size(LLAMA_7B, 1, 4096, training=True, instances="trn1.32xlarge")
    (row,) = (row for row in rows if row.tp_degree == 8)
    assert (row.fits, row.nodes, row.pp_degree, row.copies) == (True, 1, 1, 4)
    assert row.hbm_categories["optimizer"] == pytest.approx(6.74e9 * 12 / 32, rel=0.01)
    assert row.step_range_ms[0] < 64 / 81 * 1e3 < row.step_range_ms[1]  # 64 copies did 81 sequences a second.


def test_two_shallow_models_give_the_figures_of_a_deep_one():
    config, precision = replace(read_config(LLAMA_7B), layers=9), precision_named("int8")
    machine = Machine.of(INSTANCE_TYPES["trn1.32xlarge"])
    graph = Job(config, 2, 512, 512, precision).prefill_graph(8, machine)
    plan, schedule = estimate(
        graphs.serving_step(config, 8, precision, options_for(machine.instance), (2, 512, 512)), machine
    )
    assert graph.device_seconds(9, machine) == pytest.approx(schedule.seconds, rel=0.01)
    assert graph.footprint(9).weights + graph.footprint(9).cache == plan.resident + plan.constants


def test_a_mixture_reads_only_the_experts_that_it_needs():
    dense = llama(32, 4096, 32, 8, 14336, 32000)
    mixture = dense | {"model_type": "mixtral", "num_local_experts": 8, "num_experts_per_tok": 2}
    one, eight = (
        next(row for row in localneuron.size(config, instances="inf2.xlarge") if row.tp_degree == 2)
        for config in (dense, mixture)
    )
    assert 1.5 < eight.tpot_ms / one.tpot_ms < 3 and (one.fits, eight.fits) == (True, False)


@pytest.mark.parametrize(
    "arguments",
    [
        {"batch_size": 0},
        {"seq_len": 1.5},
        {"dtype": "int4"},
        {"prompt_len": 4096},
        {"instances": "inf1.xlarge"},
    ],
)
def test_a_bad_argument_is_named(arguments):
    with pytest.raises(ValueError, match=f"{next(iter(arguments))}|inf1"):
        localneuron.size(LLAMA_7B, **arguments)


@pytest.mark.parametrize(
    "text",
    [
        "instance,usd_per_hour\ninf2.xlarge,0.76",
        '\ufeffOur prices\r\n\r\nRegion;Price;Instance\r\neu;"0,76 $";INF2.xlarge \r\n;;\r\n',
        "instance\tusd per hour\ninf2.xlarge\t$0.76\n",
        "Price, by instance\ninstance;region, zone;price\ninf2.xlarge;eu, a;0,76\n",
        '{"inf2.xlarge": 0.76}',
    ],
)
def test_prices_replace_only_what_they_name(tmp_path, text):
    (tmp_path / "prices").write_bytes(text.encode())
    assert read_prices(tmp_path / "prices") == read_prices() | {"inf2.xlarge": 0.76}


@pytest.mark.parametrize(
    ("rows", "cause"),
    [
        ("inf2.xlarge,0,76", "more cells"),
        ("inf2.xlarge,-1", "above 0"),
        ("inf2.xlarge,", "above 0"),
        ("", "no price"),
        ("inf2.xlarge,€1", "dollars"),
        ("inf2.xlarg,1", "Did you mean"),
        ("inf2.xlarge,1\ninf2.xlarge,2", "two prices"),
    ],
)
def test_a_bad_price_is_named(tmp_path, rows, cause):
    (tmp_path / "prices.csv").write_text(f"instance,usd_per_hour\n{rows}\n")
    with pytest.raises(ValueError, match=cause):
        read_prices(tmp_path / "prices.csv")
