"""`localneuron check`: run a command on a private instance, and give the device's verdict on it."""

import argparse
import importlib
import json
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

from localneuron import settings
from localneuron.analysis.check import budgets, finding
from localneuron.analysis.check.baseline import Baseline
from localneuron.analysis.prices import read_prices
from localneuron.cli.run import (
    RELEASE_HELP,
    command_of,
    instance_names,
    private_instance,
    release_name,
    under_release,
)
from localneuron.errors import InputError
from localneuron.files import write_text
from localneuron.targets import releases

Protect = Callable[[Sequence[str], Sequence[str]], AbstractContextManager[Any]]

_INTERRUPTED = 128 + signal.SIGINT, 128 + signal.SIGTERM


def _argument(parse: Callable[[str], Any]) -> Callable[[str], Any]:
    def parsed(text: str) -> Any:
        try:
            return parse(text)
        except ValueError as error:
            raise argparse.ArgumentTypeError(str(error)) from None

    return parsed


def add_ci_options(add: Callable[..., Any], prefix: str = "") -> None:
    """Add the options that `check` shares with the pytest plugin."""
    add(
        f"--{prefix}fail-on",
        type=_argument(finding.parse_kinds),
        action="extend",
        metavar="KIND",
        help="fail on a finding of this kind, as in recompile, or of this severity; repeatable",
    )
    add(f"--{prefix}baseline", metavar="FILE", help="a file of accepted findings, which fail nothing")
    add(f"--{prefix}update-baseline", action="store_true", help="accept this run's findings in that file")
    add(f"--{prefix}sarif", metavar="FILE", help="write the findings as SARIF")
    add(f"--{prefix}github", action="store_true", help="print the findings as annotations for GitHub Actions")
    for name, budget in budgets.BUDGETS.items():
        option = f"--{prefix}{budgets.option_of(name)}"
        add(
            option,
            type=_argument(budget.parse),
            metavar=budget.metavar,
            help=f"fail above this: {budget.help}".replace("%", "%%"),
        )


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--instance",
        action="append",
        metavar="TYPE",
        help="predict for this type; repeatable. The command runs on the first",
    )
    add(
        "--release",
        action="append",
        type=release_name,
        metavar="X.Y",
        help=f"{RELEASE_HELP}. Give it twice to see what an upgrade from the first to the second changes",
    )
    add("--dry", action="store_true", help="compute no values: every execution gives zeros")
    add("--no-numerics", action="store_true", help="do not compare with fp32")
    add("--json", metavar="FILE", help="write the report as JSON")
    add("--html", metavar="FILE", help="write the report as one page")
    add(
        "--prices",
        metavar="FILE",
        help="on-demand (the default), reserved, or a CSV or JSON file of hourly prices",
    )
    add_ci_options(add)
    add("command_line", nargs=argparse.REMAINDER, metavar="-- COMMAND", help="what to check")


def check_writable(path: str) -> None:
    """Check that an output file can be written, before a run that may be long."""
    target = Path(os.path.realpath(path))
    is_device = target.exists() and not target.is_file()
    if target.is_dir() or not os.access(target if is_device else target.parent, os.W_OK):
        raise InputError(
            f"Cannot write {path}", cause="it is a folder, or its own folder is missing or read-only"
        )


def baseline_of(path: str | None, is_updating: bool) -> Baseline | None:
    if is_updating:
        if not path:
            raise InputError("There is no baseline to update", cause="no option names its file")
        check_writable(path)
    return Baseline(path, is_updating) if path else None


def _as_json(report: dict[str, Any]) -> str:
    return json.dumps(report, indent=1) + "\n"


class _Checker:
    """Runs the command under one release, after a check of the options that need no release."""

    def __init__(self, args: argparse.Namespace) -> None:
        self.args, self.command = args, command_of(args, "check")
        self.limits = {name: limit for name in budgets.BUDGETS if (limit := getattr(args, name)) is not None}
        self.measures, self.fail_on = not (args.dry or args.no_numerics), args.fail_on or []
        numerical = ["--max-drift"] * ("max_drift" in self.limits)
        numerical += [f"--fail-on {kind}" for kind in self.fail_on if kind in finding.NUMERICS]
        if numerical and not self.measures:
            raise InputError(
                f"{numerical[0]} needs values", cause="--dry and --no-numerics leave the numerics out"
            )
        self.prices, self.baseline = (
            read_prices(args.prices),
            baseline_of(args.baseline, args.update_baseline),
        )
        for path in filter(None, (args.json, args.html, args.sarif)):
            check_writable(path)

    def instances(self, release: str | None) -> list[str]:
        with under_release(release):
            return instance_names(self.args.instance or [])

    def report(self, release: str | None, protect: Protect | None = None) -> dict[str, Any]:
        """Run the command. `protect` gives the overlay for its files, in place of a dry run's own."""
        from localneuron import overlay
        from localneuron.cli.descendants import Descendants
        from localneuron.observe.journal.entries import Plan

        args, command, names, descendants = self.args, self.command, self.instances(release), Descendants()
        protect = protect or (overlay.protect if args.dry else _unprotected)
        with (
            under_release(release),
            private_instance(names[0], bool(args.instance), descendants.on_signal) as (home, launch),
        ):
            (folder := Path(home, "journal")).mkdir()
            drift_limit = budgets.drift_limit(self.limits) if self.measures else None
            Plan(names, drift_limit, carries_on=True, release=releases.selected().full_name).write(folder)
            # The report's modules load while the command runs.
            loading = threading.Thread(
                target=importlib.import_module, args=["localneuron.analysis.check.page"]
            )
            loading.start()
            variables = {settings.JOURNAL.name: str(folder), settings.DRY.name: str(int(args.dry))}
            with protect(command, [home]) as protected, descendants:
                status = launch(protected.command, variables)
            loading.join()
            from localneuron.analysis.check import summary

            return summary.summarise(
                folder,
                command,
                status,
                self.limits,
                self.prices,
                args.dry,
                fail_on=self.fail_on,
                baseline=self.baseline,
                unwatched=descendants.unwatched,
                running=descendants.running(),
                skipped=protected.skipped,
                has_listened=descendants.has_listened,
                stopped_at=descendants.stopped_at,
            )

    @contextmanager
    def publishing(
        self, report: dict[str, Any], text: str, page: Callable[[Any], str], annotated: list[dict[str, Any]]
    ) -> Iterator[list[str]]:
        """Write the report's files, yield its lines for more to be added, and then print them."""
        from localneuron.analysis.check import annotations

        args, lines = self.args, ["", text]
        # The files come first, since whoever reads the text may close the pipe.
        try:
            for path, render in ((args.json, _as_json), (args.html, page)):
                if path:
                    write_text(path, render(report))
            if args.sarif:
                write_text(args.sarif, annotations.sarif(annotated))
            yield lines
        finally:
            lines += annotations.workflow_commands(annotated) if args.github else ()
            print("\n".join(lines))


def _unprotected(command: Sequence[str], _shared: object) -> AbstractContextManager[Any]:
    from localneuron.overlay import Protected

    return nullcontext(Protected(command))


def _check(checker: _Checker, release: str | None) -> int:
    report, baseline = checker.report(release), checker.baseline
    from localneuron.analysis.check import annotations, page, text

    with checker.publishing(report, text.render(report), page.render, annotations.of_report(report)) as lines:
        if baseline and baseline.is_updating:
            # A run that saw less than a whole one would must not drop what the others need.
            is_whole = checker.measures and report["outcome"] == "PASS" and bool(report["graphs"])
            baseline.save(drops_unused=is_whole)
        elif baseline and baseline.unused:
            lines.append(f"  {baseline.unused:,} of the baseline's entries matched nothing in this run.")
    return report["exit_status"]


@contextmanager
def _same_input() -> Iterator[None]:
    """Rewind the standard input after a run, if it is a file."""
    position = None
    with suppress(OSError):
        position = os.lseek(0, 0, os.SEEK_CUR)
    yield
    if position is not None:
        os.lseek(0, position, os.SEEK_SET)


def _was_interrupted(report: dict[str, Any]) -> bool:
    """A signal is how a server's run ends. Any other run that it ends is too short to compare."""
    if is_cut := report["exit_status"] in _INTERRUPTED:
        print(f"localneuron check: the run under Neuron {report['release']} was interrupted", file=sys.stderr)
    return is_cut


def _compare(checker: _Checker, old: str, new: str) -> int:
    """Run under `new` first, with its changes to files held back, so that both runs start from the same."""
    from localneuron import overlay

    checker.instances(old), checker.instances(new)  # A chip that one lacks is refused before any run.
    with ExitStack() as until_the_end:
        held: list[overlay.Protected] = []

        @contextmanager
        def set_aside(command: Sequence[str], shared: Sequence[str]) -> Iterator[overlay.Protected]:
            with overlay.set_aside(command, shared, until_the_end) as protected:
                held.append(protected)
                yield protected

        print(f"[localneuron] Running under Neuron {new}, and then under {old}.", flush=True)
        with _same_input():
            after = checker.report(new, set_aside)
        if _was_interrupted(after):
            return after["exit_status"]
        print(f"\n[localneuron] Running under Neuron {old}.", flush=True)
        before = checker.report(old)
        if _was_interrupted(before):
            return before["exit_status"]
    from localneuron.analysis.check import upgrade, upgrade_page, upgrade_text

    report = upgrade.compare(before, after, held[0].skipped)
    with checker.publishing(
        report, upgrade_text.render(report), upgrade_page.render, upgrade_text.annotated(report)
    ):
        return report["exit_status"]


def run(args: argparse.Namespace) -> int:
    """Return the command's own status if it failed, else 0 for PASS, 1 for FAIL and 3 for UNKNOWN."""
    names = list(dict.fromkeys(args.release or [None]))
    if len(names) > 2:
        raise InputError(
            f"--release names {len(names)} releases",
            cause="an upgrade report compares two: the one that you use, and the one to move to",
        )
    if len(names) == 2 and args.update_baseline:
        raise InputError("--update-baseline needs one release", cause="a baseline holds one run's findings")
    checker = _Checker(args)
    return _compare(checker, *names) if len(names) == 2 else _check(checker, names[0])
