"""`nccom-test`, in this process where the start of another would be most of the time."""

import json
from pathlib import Path

import pytest

from localneuron.cli.nccom_test.cli import main
from localneuron.device.collectives import threads


@pytest.fixture
def nccom(capsys, monkeypatch):
    monkeypatch.setenv("LOCALNEURON_INSTANCE", "trn1.32xlarge")
    monkeypatch.setenv("HOME", ".")
    monkeypatch.setattr("warnings.formatwarning", None)  # The command sets its own.

    def run(line, status=0):
        try:
            ended = main(line.split())
        except SystemExit as exit:
            ended = exit.code
        out, err = capsys.readouterr()
        assert ended == status, err
        return out if status == 0 else out + err

    return run


def test_the_quick_check_is_near_the_published_figure(tool):
    heads, row, average = tool("nccom-test -r 2 allr", LOCALNEURON_INSTANCE="trn1.2xlarge").splitlines()
    assert heads.split() == "size(B) count(elems) type time:avg(us) algbw(GB/s) busbw(GB/s)".split()
    assert row.split()[:3] == ["33554432", "33554432", "uint8"]
    assert float(row.split()[3]) == pytest.approx(768, rel=0.3) and average.startswith("Avg bus bandwidth:")


def test_the_quick_check_runs_on_trn2_with_a_warning(nccom, monkeypatch):
    monkeypatch.setenv("LOCALNEURON_INSTANCE", "trn2.48xlarge")
    with pytest.warns(UserWarning, match="(?s)among 2 workers.*Set --nworkers"):
        assert "Avg bus bandwidth" in nccom("allr -r 2 -b 8 -e 8")


def test_sizes_and_bandwidths_follow_the_manual(nccom):
    nccom(
        "-r 32 --minbytes 1kb --maxbytes 1mb --stepfactor 8 --datatype fp32 --check allg"
        " --show-input-output-size --report-to-json-file out.json"
    )
    rows = json.loads(Path("out.json").read_text())["results"]
    assert [list(row.values())[:4] for row in rows] == [
        [n, n // 4, n // 32, n] for n in (1024, 8192, 65536, 524288)
    ]
    for row in rows:
        assert row["algbw(GB/s)"] == pytest.approx(row["size(B)"] / row["time:avg(us)"] / 1e3, rel=1e-2)
        assert row["busbw(GB/s)"] == pytest.approx(row["algbw(GB/s)"] * 31 / 32) and row["data_moved"]
    assert [line.split()[0] for line in nccom("-r 2 -b 8 -e 16 -i 4 allr").splitlines()[1:-1]] == [
        "8",
        "12",
        "16",
    ]


@pytest.mark.parametrize("flag", ["-s", "--stats"])
def test_each_statistic_has_a_column(nccom, flag):
    heads, row, _ = (line.split() for line in nccom(f"allr -r 2 -b 8 -e 8 {flag} p10 avg").splitlines())
    assert heads[3:6] == ["time:p10(us)", "time:avg(us)", "algbw(GB/s)"]
    assert len(row) == len(heads) and row[3] == row[4]


@pytest.mark.filterwarnings("error::localneuron.errors.DeviceWarning")
@pytest.mark.parametrize("datatype", "uint8 int8 uint16 int16 fp16 bf16 uint32 int32 fp32".split())
def test_every_operation_gives_the_right_data(nccom, datatype):
    assert (
        nccom(f"allr allg redsct sendrecv alltoall -r 8 -b 5000 -e 5000 -n 1 -c -d {datatype}").count("Avg")
        == 5
    )


@pytest.mark.parametrize("operation", "allr allg redsct sendrecv alltoall".split())
def test_the_check_notices_wrong_data(nccom, monkeypatch, operation):
    right = threads.perform
    monkeypatch.setattr(threads, "perform", lambda *arguments: [right(*arguments)[0][::-1]])
    assert "correctness check failed" in nccom(f"{operation} -r 2 -b 4k -e 4k -c -d fp32", status=1)


def test_two_nodes_are_slower_and_large_sizes_are_only_predicted(nccom, monkeypatch):
    line = "-b 1GB -e 1GB -n 5 -d fp32 allr --report-to-json-file"
    nccom(f"-r 32 {line} one.json")
    assert "NEURON_RT_ROOT_COMM_ID" in nccom(f"-r 64 -N 2 {line} two.json", status=2)
    monkeypatch.setenv("NEURON_RT_ROOT_COMM_ID", "127.0.0.1:45654")
    assert "Too few hosts" in nccom(f"-r 64 -N 2 {line} two.json", status=2)
    nccom(f"-r 64 -N 2 {line} two.json -s 127.0.0.1 127.0.0.1")
    one, two = (json.loads(Path(f"{name}.json").read_text())["results"][0] for name in ("one", "two"))
    assert two["time:avg(us)"] > one["time:avg(us)"] and not two["data_moved"]


@pytest.mark.filterwarnings("ignore:This model will not load")
@pytest.mark.parametrize(
    ("line", "status", "cause"),
    [
        ("allr -r 4", 1, "among 4 workers is not supported"),
        ("allr -r 64", 1, "Requested:64 Available:32"),
        ("allr -r 2 -b 12G -e 12G", 1, "1 errors found - test failed"),
        ("allr -r 2 --stats p101", 2, "percentile such as"),
        ("allr -r 0", 2, "not a whole number from 2"),
        ("allr -r 2 -b 3x", 2, "no size such as"),
        ("allr -r 2 -b 1G", 2, "is above --maxbytes"),
        ("allr -r 2 -b 1 -i 1", 2, "Too many sizes"),
        ("allr -r 5 -N 2", 2, "cannot share 5 equally"),
    ],
)
def test_refusals(nccom, line, status, cause):
    assert cause in nccom(line, status)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "line",
    [
        "-r 2 --minbytes 1kb --maxbytes 1gb --stepfactor 4 --datatype fp32 allr",
        "allr allg -b 512kb -e 512kb -r 32 -n 10 -d fp32 -w 1 -f 512",
        "-r 64 -N 2 -b 8 -e 1GB -f 2 -n 50 -w 5 -d fp32 allr --hosts 127.0.0.1 127.0.0.1",
    ],
)
def test_the_manuals_longer_lines(nccom, monkeypatch, line):
    monkeypatch.setenv("NEURON_RT_ROOT_COMM_ID", "127.0.0.1:45654")
    assert "Avg bus bandwidth" in nccom(line)
