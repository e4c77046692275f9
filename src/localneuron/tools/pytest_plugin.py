"""The pytest plugin: a private instance for each worker, and `check`'s budgets for each test."""

import tempfile
from collections.abc import Generator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import pytest

from localneuron import settings
from localneuron.hardware.instances import INSTANCE_TYPES
from localneuron.report.check import budgets
from localneuron.runtime.log import printable
from localneuron.tools.check import add_budgets

_MARKER = "localneuron"


def pytest_addoption(parser: pytest.Parser) -> None:
    add = parser.getgroup(
        "localneuron", "simulated Neuron devices; each budget holds for each test"
    ).addoption
    add("--localneuron-instance", choices=list(INSTANCE_TYPES), metavar="TYPE", help="the instance type")
    add("--localneuron-shared", action="store_true", help="contend for cores with other workers and programs")
    add_budgets(add, prefix="localneuron-")


def pytest_configure(config: pytest.Config) -> None:
    """This runs in each of xdist's workers too."""
    config.addinivalue_line("markers", f"{_MARKER}({', '.join(budgets.BUDGETS)}): fail the test above these")
    stack = ExitStack()
    config.add_cleanup(stack.close)
    if name := config.getoption("localneuron_instance"):
        stack.enter_context(settings.temporarily(settings.INSTANCE.name, name))
    if not config.getoption("localneuron_shared"):
        home = stack.enter_context(
            tempfile.TemporaryDirectory(prefix="localneuron-pytest-", ignore_cleanup_errors=True)
        )
        stack.enter_context(settings.temporarily(settings.HOME.name, home))


def _limits(item: pytest.Item) -> dict[str, float]:
    """The nearest marker wins, and any marker over the command line."""
    given = {name: item.config.getoption(f"localneuron_{name}") for name in budgets.BUDGETS}
    for marker in reversed(list(item.iter_markers(_MARKER))):
        if marker.args or marker.kwargs.keys() - given.keys():
            pytest.fail(f"The {_MARKER} marker takes only the keywords {', '.join(given)}", pytrace=False)
        given |= marker.kwargs
    try:
        return {
            name: budgets.BUDGETS[name].parse(value) for name, value in given.items() if value is not None
        }
    except ValueError as error:
        raise pytest.fail.Exception(f"In the {_MARKER} marker, {error}", pytrace=False) from None


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, Any, Any]:
    if not (limits := _limits(item)):
        return (yield)
    from localneuron.report.check import summary, text
    from localneuron.runtime import instance, journal
    from localneuron.runtime.journal.book import Plan

    with tempfile.TemporaryDirectory(prefix="localneuron-journal-", ignore_cleanup_errors=True) as folder:
        drift_limit = budgets.drift_limit(limits) if "max_drift" in limits else None
        Plan([instance.instance_type().name], drift_limit).write(Path(folder))
        try:
            with settings.temporarily(settings.JOURNAL.name, folder):
                journal.follow_setting()
                result = yield
        finally:
            journal.follow_setting()
        report = summary.summarise(Path(folder), [item.nodeid], 0, limits, {})
    if broken := [budgets.describe(row) for row in report["budgets"] if not row["is_met"]]:
        lines = [*(f"[localneuron] {line}" for line in broken), *text.finding_lines(report)]
        pytest.fail("\n".join(map(printable, lines)), pytrace=False)
    return result
