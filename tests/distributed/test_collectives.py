"""What each collective gives each of four ranks, against plain PyTorch on all their inputs."""

from functools import reduce

import pytest
import torch
from torch.testing import assert_close

from distributed.launch import forked, succeeded
from distributed.programs.every_collective import batch_norm, data

RANKS = range(4)
X = [data(rank) for rank in RANKS]
WHOLE = [(x * 100).long() for x in X]


def run(folder):
    result = succeeded(forked(4, "every_collective.py", folder, LOCALNEURON_INSTANCE="inf2.24xlarge"))
    return result, [torch.load(folder / f"{rank}.pt", weights_only=False) for rank in RANKS]


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    return *run(folder := tmp_path_factory.mktemp("collectives")), folder


@pytest.fixture(params=RANKS)
def rank(request):
    return request.param


def test_xm_collectives(job, rank):
    x, pair, total = X[rank], X[rank % 2 :: 2], sum(X)
    y, grad, mean = batch_norm(torch.nn.BatchNorm1d(8), torch.cat(X))
    expected = {
        "sum": total,
        "mul": reduce(torch.mul, X),
        "min": reduce(torch.minimum, X),
        "max": reduce(torch.maximum, X),
        "nan": [torch.tensor(torch.nan)] * 2,
        "scaled": total / 4,
        "and": reduce(torch.bitwise_and, WHOLE),
        "or": reduce(torch.maximum, X) > 1,
        "bf16": sum(each.bfloat16().float() for each in X).bfloat16(),
        "constant": torch.tensor(4.0),
        "pairs": sum(pair),
        "uneven": sum(X[1:]) if rank else x,
        "chained": reduce(torch.maximum, [sum(X[r % 2 :: 2]) * X[r] for r in RANKS]) + x,
        "listed": [total, sum(WHOLE), total[1], total[:0], sum(data(r, 300_000) for r in RANKS)],
        "rows": torch.cat([x[:1], total[1:3], x[3:]]),
        "gather": torch.cat(X, 1),
        "gather list": [torch.cat(X[::-1]).bfloat16(), torch.stack(X[::-1])[:, 0, 0], torch.cat(X[::-1])],
        "scatter": total.chunk(4, 1)[rank] / 2,
        "scatter pairs": [torch.maximum(*pair).chunk(2)[rank // 2]],
        "to all": torch.cat([each[rank : rank + 1] for each in X], 1),
        "to all reversed": torch.cat([each.chunk(4, 1)[3 - rank] for each in X[::-1]]),
        "permute": [X[2], X[0], X[1], x * 0][rank],
        "broadcast": [X[2], X[2] > 0],
        "gather gradient": torch.arange(16.0).chunk(4)[rank][:, None].expand_as(x),
        "input": x,
        "product": data(9, 3, 16) @ data(rank, 16, 4),
        "batch norm": [y.chunk(4)[rank], grad.chunk(4)[rank], mean],
    }
    assert_close(job[1][rank]["xm"], expected, equal_nan=True)


def test_the_process_group_and_its_subgroups(job, rank):
    expected = {
        "summed": X[rank] + X[rank ^ 1],
        "copied": X[rank % 2 + 2],
        "parts": X[rank % 2 :: 2],
        "shard": sum(X)[rank : rank + 1],
        "swapped": torch.stack([x[rank] for x in X]),
    }
    assert_close(job[1][rank]["dist"], expected)


def test_collectives_cut_no_graph(job):
    assert [results["executions"] for results in job[1]] == [1] * 4


def test_a_result_that_some_ranks_drop_does_not_part_them(job, rank):
    assert_close(job[1][rank]["after a dropped one"], reduce(torch.maximum, X))


def test_replicas_stay_equal_under_stochastic_rounding(job):
    weights = [results["stochastic"] for results in job[1]]
    assert all(torch.equal(each, weights[0]) for each in weights)
    assert_close(
        weights[0].float(), data(9, 200) - 0.009 * sum(data(r, 200) for r in RANKS), rtol=0.03, atol=0.01
    )


def test_a_graph_that_is_new_to_some_ranks_warns(job, rank):
    cause = "only rank 1 came to this collective with a new graph"
    assert job[1][rank]["alone with a new graph"] == [[], [], [cause]]


def test_values_travel_between_hosts(job, rank):
    assert job[1][rank]["payloads"] == [b"x" * r * 50_000 for r in RANKS]
    assert job[1][rank]["mesh"] == 6 and job[1][rank]["turn"] == "alone"


def test_only_the_master_prints_and_saves(job):
    assert job[0].stdout == "the master is 0\n" and torch.load(job[2] / "master.pt") == 0


def test_gradient_buckets_follow_their_variables(job):
    assert job[1][0]["buckets"] == [(1, [-1.0]), (3, [-1.0]), (1, [-1.0])]


def test_every_socket_listens_on_loopback(job, rank):
    assert job[1][rank]["listening"] == ["0100007F"]


def test_sums_repeat_bit_for_bit_between_ranks_and_runs(job, tmp_path):
    sums = [results["xm"]["listed"] for results in (*job[1], *run(tmp_path)[1])]
    assert_close(sums[1:], sums[:1] * 7, rtol=0, atol=0)


@pytest.mark.exhaustive
@pytest.mark.parametrize("count", [150])
def test_random_programs_match_eager(count):
    assert succeeded(forked(2, "random_steps.py", count)).stdout == f"checked {count}\n"
