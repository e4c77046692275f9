"""`localneuron check`: run a command on a private instance, and give the device's verdict on it."""

import argparse
import importlib
import json
import os
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

from localneuron import settings
from localneuron.errors import InputError
from localneuron.files import atomic_write
from localneuron.report.check import budgets
from localneuron.report.prices import instance_named, read_prices
from localneuron.runtime import instance
from localneuron.tools.run import command_of, private_instance


def _argument(parse: Callable[[str], float]) -> Callable[[str], float]:
    def parsed(text: str) -> float:
        try:
            return parse(text)
        except ValueError as error:
            raise argparse.ArgumentTypeError(str(error)) from None

    return parsed


def add_budgets(add: Callable[..., Any], prefix: str = "") -> None:
    for name, budget in budgets.BUDGETS.items():
        option = f"--{prefix}{budgets.option_of(name)}"
        add(
            option,
            type=_argument(budget.parse),
            metavar=budget.metavar,
            help=f"fail above this: {budget.help}",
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
    add_budgets(add)
    add("command_line", nargs=argparse.REMAINDER, metavar="-- COMMAND", help="what to check")


def _check_writable(path: str) -> None:
    """Before the run, which may be long."""
    target = Path(os.path.realpath(path))
    is_device = target.exists() and not target.is_file()
    if target.is_dir() or not os.access(target if is_device else target.parent, os.W_OK):
        raise InputError(
            f"Cannot write {path}", cause="it is a folder, or its own folder is missing or read-only"
        )


def _as_json(report: dict[str, Any]) -> str:
    return json.dumps(report, indent=1) + "\n"


def run(args: argparse.Namespace) -> int:
    """The command's own status if it failed, else 1 if the device would refuse it or a budget is broken."""
    from localneuron.runtime.journal.book import Plan

    command = command_of(args, "check")
    names = [
        instance_named(name).name for name in dict.fromkeys(args.instance or [instance.instance_type().name])
    ]
    limits = {name: limit for name in budgets.BUDGETS if (limit := getattr(args, name)) is not None}
    measures = not (args.dry or args.no_numerics)
    if "max_drift" in limits and not measures:
        raise InputError("--max-drift needs values", cause="--dry and --no-numerics leave the numerics out")
    prices = read_prices(args.prices)
    for path in filter(None, (args.json, args.html)):
        _check_writable(path)

    with private_instance(names[0]) as (home, launch):
        (folder := Path(home, "journal")).mkdir()
        Plan(names, budgets.drift_limit(limits) if measures else None, carries_on=True).write(folder)
        # The report's modules load while the command runs.
        loading = threading.Thread(target=importlib.import_module, args=["localneuron.report.check.page"])
        loading.start()
        status = launch(command, {settings.JOURNAL.name: str(folder), settings.DRY.name: str(int(args.dry))})
        loading.join()
        from localneuron.report.check import page, summary, text

        report = summary.summarise(folder, command, status, limits, prices, args.dry)
    # The files come first, since whoever reads the text may close the pipe.
    try:
        for path, render in ((args.json, _as_json), (args.html, page.render)):
            if path:
                with atomic_write(path) as file:
                    file.write(render(report).encode(errors="backslashreplace"))
    finally:
        encoding = sys.stdout.encoding
        print(f"\n{text.render(report)}".encode(encoding, "backslashreplace").decode(encoding))
    return report["exit_status"]
