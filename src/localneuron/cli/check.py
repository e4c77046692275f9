"""`localneuron check`: run a command on a private instance, and give the device's verdict on it."""

import argparse
import importlib
import json
import os
import threading
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from localneuron import settings
from localneuron.analysis.check import budgets, finding
from localneuron.analysis.check.baseline import Baseline
from localneuron.analysis.prices import instance_named, read_prices
from localneuron.cli.run import command_of, private_instance
from localneuron.errors import InputError
from localneuron.files import atomic_write
from localneuron.simulations import current_simulation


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
    add("--dry", action="store_true", help="compute no values: every execution gives zeros")
    add("--no-numerics", action="store_true", help="do not compare with fp32")
    add("--json", metavar="FILE", help="write the report as JSON")
    add("--html", metavar="FILE", help="write the report as one page")
    add("--prices", metavar="FILE", help="hourly prices, as CSV or JSON")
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


def write(path: str, content: str) -> None:
    with atomic_write(path) as file:
        file.write(content.encode(errors="backslashreplace"))


def _as_json(report: dict[str, Any]) -> str:
    return json.dumps(report, indent=1) + "\n"


def run(args: argparse.Namespace) -> int:
    """Return the command's own status if it failed, else 0 for PASS, 1 for FAIL and 3 for UNKNOWN."""
    from localneuron import overlay
    from localneuron.cli.descendants import Descendants
    from localneuron.observe.journal.entries import Plan

    command = command_of(args, "check")
    names = [
        instance_named(name).name
        for name in dict.fromkeys(args.instance or [current_simulation().instance.type.name])
    ]
    limits = {name: limit for name in budgets.BUDGETS if (limit := getattr(args, name)) is not None}
    measures = not (args.dry or args.no_numerics)
    fail_on = args.fail_on or []
    numerical = ["--max-drift"] * ("max_drift" in limits)
    numerical += [f"--fail-on {kind}" for kind in fail_on if kind in finding.NUMERICS]
    if numerical and not measures:
        raise InputError(
            f"{numerical[0]} needs values", cause="--dry and --no-numerics leave the numerics out"
        )
    prices, baseline = read_prices(args.prices), baseline_of(args.baseline, args.update_baseline)
    for path in filter(None, (args.json, args.html, args.sarif)):
        check_writable(path)

    descendants = Descendants()
    with private_instance(names[0], bool(args.instance), descendants.on_signal) as (home, launch):
        (folder := Path(home, "journal")).mkdir()
        Plan(names, budgets.drift_limit(limits) if measures else None, carries_on=True).write(folder)
        # The report's modules load while the command runs.
        loading = threading.Thread(target=importlib.import_module, args=["localneuron.analysis.check.page"])
        loading.start()
        variables = {settings.JOURNAL.name: str(folder), settings.DRY.name: str(int(args.dry))}
        protection = overlay.protect(command, [home]) if args.dry else nullcontext(overlay.Protected(command))
        with protection as protected, descendants:
            status = launch(protected.command, variables)
        loading.join()
        from localneuron.analysis.check import annotations, page, summary, text

        report = summary.summarise(
            folder,
            command,
            status,
            limits,
            prices,
            args.dry,
            fail_on=fail_on,
            baseline=baseline,
            unwatched=descendants.unwatched,
            running=descendants.running(),
            skipped=protected.skipped,
            has_listened=descendants.has_listened,
            stopped_at=descendants.stopped_at,
        )
    lines, annotated = ["", text.render(report)], annotations.of_report(report)
    # The files come first, since whoever reads the text may close the pipe.
    try:
        for path, render in ((args.json, _as_json), (args.html, page.render)):
            if path:
                write(path, render(report))
        if args.sarif:
            write(args.sarif, annotations.sarif(annotated))
        if baseline and baseline.is_updating:
            # A run that saw less than a whole one would must not drop what the others need.
            is_whole = measures and report["outcome"] == "PASS" and bool(report["graphs"])
            baseline.save(drops_unused=is_whole)
        elif baseline and baseline.unused:
            lines.append(f"  {baseline.unused:,} of the baseline's entries matched nothing in this run.")
    finally:
        lines += annotations.workflow_commands(annotated) if args.github else ()
        print("\n".join(lines))
    return report["exit_status"]
