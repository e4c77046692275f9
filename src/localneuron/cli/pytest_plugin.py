"""The pytest plugin: a private instance for each worker, and `check`'s budgets for each test."""

import gc
import tempfile
from collections.abc import Generator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import pytest

from localneuron import settings
from localneuron.analysis.check import budgets, finding
from localneuron.cli import check
from localneuron.cli.run import RELEASE_HELP, instance_names, release_name, under_release
from localneuron.errors import InputError, SettingError
from localneuron.files import write_text
from localneuron.runtime_log import printable
from localneuron.simulations import current_simulation, follow_journal_setting
from localneuron.targets import releases
from localneuron.targets.instances import INSTANCE_TYPES

_MARKER = "localneuron"
_PARSERS = {name: budget.parse for name, budget in budgets.BUDGETS.items()} | {"fail_on": finding.parse_kinds}
_OUTPUTS = "baseline", "sarif", "github"  # Each has every test watched, with or without a budget.
_SEEN = pytest.StashKey[dict[str, Any]]()


def pytest_addoption(parser: pytest.Parser) -> None:
    add = parser.getgroup(
        "localneuron", "simulated Neuron devices; each budget holds for each test"
    ).addoption
    add("--localneuron-instance", choices=list(INSTANCE_TYPES), metavar="TYPE", help="the instance type")
    add("--localneuron-release", type=release_name, metavar="X.Y", help=RELEASE_HELP)
    add("--localneuron-shared", action="store_true", help="contend for cores with other workers and programs")
    check.add_ci_options(add, prefix="localneuron-")


def _option(config: pytest.Config, name: str) -> Any:
    return config.getoption(f"localneuron_{name}")


def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    """Name the release and the instance before a conftest.py can import a package that depends on them."""
    stack, known = ExitStack(), early_config.known_args_namespace
    early_config.add_cleanup(stack.close)
    _choose(stack, known.localneuron_release, known.localneuron_instance)


def _choose(stack: ExitStack, release: str | None, instance: str | None) -> None:
    stack.enter_context(under_release(release))
    if instance:
        stack.enter_context(settings.temporarily(settings.INSTANCE.name, instance))


def pytest_configure(config: pytest.Config) -> None:
    """Give this process a private instance. This hook runs in each xdist worker too."""
    config.addinivalue_line("markers", f"{_MARKER}({', '.join(_PARSERS)}): fail the test above these")
    stack = ExitStack()
    config.add_cleanup(stack.close)
    _choose(stack, _option(config, "release"), name := _option(config, "instance"))
    if not _option(config, "shared"):
        home = stack.enter_context(
            tempfile.TemporaryDirectory(prefix="localneuron-pytest-", ignore_cleanup_errors=True)
        )
        stack.enter_context(settings.temporarily(settings.HOME.name, home))
    try:
        if name or _option(config, "release"):
            instance_names([name] if name else [])
        config.pluginmanager.register(_Outputs(config), "localneuron-outputs")
    except (InputError, SettingError) as error:
        raise pytest.UsageError(str(error)) from None


def pytest_report_header() -> list[str]:
    if release := releases.BY_NAME.get(settings.RELEASE.get() or ""):
        return [f"localneuron: Neuron {release.full_name} on {releases.instance_name()}"]
    return []


class _Outputs:
    """Write the baseline and annotations. Under xdist, the controller collects every worker's findings."""

    def __init__(self, config: pytest.Config) -> None:
        self.baseline = check.baseline_of(_option(config, "baseline"), _option(config, "update_baseline"))
        self._config, self._annotations = config, dict[str, Any]()
        self._sarif = _option(config, "sarif") and str(Path(_option(config, "sarif")).absolute())
        if self._sarif:
            check.check_writable(self._sarif)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if seen := getattr(report, "localneuron", None):
            for each in seen["annotations"]:
                self._annotations.setdefault(str((each["title"], each["source"])), each)
            if self.baseline and self.baseline.is_updating:
                self.baseline.split(finding.Finding(**each) for each in seen["accepted"])

    def pytest_sessionfinish(self) -> None:
        if hasattr(self._config, "workerinput"):
            return
        if self.baseline and self.baseline.is_updating:
            self.baseline.save(drops_unused=False)  # The session may have run only some of the tests.
        if self._sarif:
            from localneuron.analysis.check import annotations

            write_text(self._sarif, annotations.sarif(self._annotations.values()))

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if _option(self._config, "github"):
            from localneuron.analysis.check import annotations

            for line in annotations.workflow_commands(self._annotations.values()):
                terminalreporter.write_line(line)


def _wanted(item: pytest.Item) -> dict[str, Any]:
    """Collect a test's budgets. The nearest marker wins, and any marker overrides the command line."""
    given = {name: _option(item.config, name) for name in _PARSERS}
    for marker in reversed(list(item.iter_markers(_MARKER))):
        if marker.args or marker.kwargs.keys() - given.keys():
            pytest.fail(f"The {_MARKER} marker takes only the keywords {', '.join(given)}", pytrace=False)
        try:
            given |= {name: None if x is None else _PARSERS[name](x) for name, x in marker.kwargs.items()}
        except (TypeError, ValueError) as error:
            raise pytest.fail.Exception(f"In the {_MARKER} marker, {error}", pytrace=False) from None
    return {name: value for name, value in given.items() if value is not None}


def _report_of(
    item: pytest.Item, folder: Path, limits: dict[str, float], fail_on: list[str]
) -> dict[str, Any]:
    from localneuron.analysis.check import annotations, summary

    outputs: Any = item.config.pluginmanager.get_plugin("localneuron-outputs")
    report = summary.summarise(
        folder, [item.nodeid], 0, limits, {}, fail_on=fail_on, baseline=outputs.baseline
    )
    if not report["graphs"]:
        # A budget for many tests does not ask that each of them uses the device.
        own = {name for marker in item.own_markers if marker.name == _MARKER for name in marker.kwargs}
        report["budgets"] = [
            row for row in report["budgets"] if row["is_met"] is not None or row["name"] in own
        ]
    item.stash[_SEEN] = {
        "annotations": annotations.of_report(report, with_verdict=False),
        "accepted": report["accepted"],
    }
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, Any, Any]:
    limits = _wanted(item)
    if not limits and not any(_option(item.config, name) for name in _OUTPUTS):
        return (yield)
    from localneuron.analysis.check import text
    from localneuron.observe.journal.entries import Plan

    fail_on = limits.pop("fail_on", [])
    measures = "max_drift" in limits or not {*finding.NUMERICS, *finding.SEVERITIES}.isdisjoint(fail_on)
    if "max_hbm" in limits:
        gc.collect()  # What earlier tests have dropped must not be freed to this one's credit.
    with tempfile.TemporaryDirectory(prefix="localneuron-journal-", ignore_cleanup_errors=True) as folder:
        Plan(
            [current_simulation().instance.type.name],
            budgets.drift_limit(limits) if measures else None,
            release=releases.selected().full_name,
        ).write(Path(folder))
        try:
            with settings.temporarily(settings.JOURNAL.name, folder):
                follow_journal_setting()
                result = yield
        finally:
            follow_journal_setting()
            report = _report_of(item, Path(folder), limits, fail_on)
    broken = [budgets.describe(row) for row in report["budgets"] if not row["is_met"]]
    if any(text.is_flagged(report, each) for each in report["findings"]):
        broken.append(f"fail-on: the test has findings of {' or '.join(fail_on)}")
    if broken:
        lines = [*(f"[localneuron] {line}" for line in broken), f"  {text.setting(report)}"]
        lines += text.finding_lines(report)
        pytest.fail("\n".join(map(printable, lines)), pytrace=False)
    return result


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item: pytest.Item, call: pytest.CallInfo) -> Generator[None, Any, Any]:
    report = yield
    if call.when == "call" and _SEEN in item.stash:
        report.localneuron = item.stash[_SEEN]
    return report
