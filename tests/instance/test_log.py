import os
import re
import syslog

import pytest

from localneuron.runtime_log import log

LEVELS = ["ERROR", "WARN", "INFO", "DEBUG", "TRACE"]


def test_the_line_has_the_devices_shape(capsys):
    log("ERROR", "NMGR", "dlr_infer", "one\ntwo \x1b[2J")
    start = rf"\d{{4}}-[A-Z][a-z]{{2}}-\d\d \d\d:\d\d:\d\d\.\d{{6}} {os.getpid()}:\d+ ERROR  NMGR:dlr_infer +"
    assert re.fullmatch(rf"{start}one\n{start}two \\x1b\[2J\n", capsys.readouterr().err)


@pytest.mark.parametrize(
    ("value", "shown"), [("", 1), ("QUIET", 0), ("WARNING", 2), ("info", 3), ("TRACE", 5)]
)
def test_the_level_filters(env, capsys, value, shown):
    env(NEURON_RT_LOG_LEVEL=value)
    for level in LEVELS:
        log(level, "NRT", "nrt_init", level)
    assert [line.split()[-1] for line in capsys.readouterr().err.splitlines()] == LEVELS[:shown]


def test_a_component_has_its_own_level_and_file(env, tmp_path, capsys):
    env(NEURON_RT_LOG_LEVEL_TDRV="DEBUG", NEURON_RT_LOG_LOCATION_TDRV=tmp_path / "tdrv.log")
    for component in ("TDRV", "NMGR", "TDRV"):
        log("DEBUG", component, "function", "detail")
    assert (tmp_path / "tdrv.log").read_text().count("TDRV:function") == 2
    assert capsys.readouterr().err == ""


def test_an_unwritable_file_loses_no_line(env, tmp_path, capsys):
    env(NEURON_RT_LOG_LOCATION_NRT=tmp_path / "absent" / "nrt.log")
    log("ERROR", "NRT", "nrt_init", "the news")
    assert re.search(r"(?s)NEURON_RT_LOG_LOCATION_NRT.*the news", capsys.readouterr().err)


def test_syslog_takes_the_consoles_place(env, monkeypatch, capsys):
    sent = []
    monkeypatch.setattr(syslog, "syslog", lambda priority, line: sent.append((priority, line.split()[-1])))
    env(NEURON_RT_LOG_LOCATION="SYSLOG")
    log("ERROR", "NRT", "nrt_init", "news")
    assert sent == [(syslog.LOG_ERR, "news")]
    assert capsys.readouterr().err == ""
