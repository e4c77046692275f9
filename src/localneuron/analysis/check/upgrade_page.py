"""The upgrade report as one HTML page, which holds no script and loads nothing."""

from typing import Any

from localneuron.analysis.check import upgrade_text
from localneuron.analysis.check.page import finding_card, section
from localneuron.analysis.check.upgrade import Upgrade
from localneuron.analysis.markup import Markup, document, table, tag

_TONES = {"PASS": "pass", "FAIL": "error", "UNKNOWN": "warning"}


def _card(*content: Any) -> Markup:
    return tag("div", content, class_="card")


def _defaults(report: Upgrade, changed: list[dict[str, Any]]) -> Markup:
    rows = [["what", "since", *report["releases"], "affects", "restored by"]]
    for row in changed:
        values = row["before"], upgrade_text.new_value(row)
        rows.append([row["title"], row["release"], *values, row["affects"], row["restored_by"] or "nothing"])
    return _card(table(rows, left=len(rows[0])))


def render(report: Upgrade) -> str:
    (word, sentence), effects = upgrade_text.headline(report), upgrade_text.effect_table(report)
    header = tag(
        "header",
        tag("code", upgrade_text.command_line(report), class_="soft"),
        tag("h1", tag("span", word, class_="tone"), " ", sentence),
        [tag("p", line) for line in upgrade_text.run_lines(report)],
        class_=_TONES.get(word, "note"),
    )
    ending = f"localneuron {report['localneuron']}. Times and memory are predictions, not measurements."
    body = [
        header,
        [
            section(title, list(map(finding_card, x)))
            for title, x in upgrade_text.new_findings(report).items()
        ],
        effects and section("Accuracy, and predicted memory and time", _card(table(effects, left=1))),
        [section(title, _defaults(report, rows)) for title, rows in upgrade_text.defaults(report)],
        [
            section(title, _card([tag("p", line) for line in lines]))
            for title, lines in upgrade_text.other_findings(report)
        ],
        [tag("p", note, class_="soft") for note in (*upgrade_text.notes(report), ending)],
    ]
    return document("{}: from Neuron {} to {}".format(word, *report["releases"]), body)
