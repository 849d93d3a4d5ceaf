"""A check's outcome for a CI system. An error gets a report too, so that it can never look like a pass."""

import re
from urllib.parse import quote
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from flatness.errors import ProblemDetails, printable
from flatness.reports.findings import (
    baseline_text,
    explanations,
    findings_table,
    sides_sentence,
    verdict_sentence,
    worsened_table,
)
from flatness.reports.wording import Table
from flatness.schema.checks import Comparison
from flatness.schema.studies import Labels


def markdown(outcome: Comparison | ProblemDetails, labels: Labels) -> str:
    if isinstance(outcome, ProblemDetails):
        parts = ["## flatness: error", f"{_code(outcome.code)}: {_text(outcome.detail)}"]
    else:
        findings, sentences = findings_table(outcome), (verdict_sentence(outcome), *explanations(outcome))
        rows = [(_text(name), *cells) for name, *cells in findings.rows]
        parts = [f"## flatness: {outcome.verdict}", _code(sides_sentence(outcome)), *map(_text, sentences)]
        paired = "paired, and " * bool(outcome.baseline)
        parts.append(_table(findings._replace(rows=rows)))
        parts.append(f"{_text(findings.title)}. Intervals are {paired}widened for the number of tests and looks.")
        if outcome.url:
            parts.append(f"[The check's page](<{quote(outcome.url, safe=':/%[]')}>)")
        if outcome.worsened:
            worsened = worsened_table(outcome)
            rows = [(*map(_name, row[:2]), *row[2:]) for row in worsened.rows]
            parts.append(
                f"<details><summary>{worsened.title}</summary>\n\n{_table(worsened._replace(rows=rows))}\n\n</details>"
            )
    if labels:
        parts.append(" · ".join(_code(f"{key}={value}") for key, value in labels.items()))
    return "\n\n".join(parts) + "\n"


def junit(outcome: Comparison | ProblemDetails, labels: Labels) -> str:
    """A regression is a failure. An undecided figure is an error, as it is not a pass either."""
    suite = Element("testsuite", name="flatness")
    properties = SubElement(suite, "properties")
    for key, value in (labels | _properties(outcome)).items():
        SubElement(properties, "property", name=printable(key), value=printable(str(value)))
    if isinstance(outcome, ProblemDetails):
        case = SubElement(suite, "testcase", classname="flatness", name="check")
        SubElement(case, "error", type=outcome.code, message=printable(outcome.detail))
    else:
        table = findings_table(outcome)
        for finding, row in zip(outcome.findings, table.rows, strict=True):
            # A test's name stays the same from run to run, whichever class came nearest to failing.
            name = finding.figure + f"[{finding.label}]" * (finding.label is not None and finding.verdict != "passed")
            case = SubElement(suite, "testcase", classname=f"flatness.{finding.against}", name=name)
            figures = "; ".join(f"{column}: {cell}" for column, cell in zip(table.columns, row, strict=True))
            if finding.verdict != "passed":
                kind = "failure" if finding.verdict == "regressed" else "error"
                SubElement(case, kind, type=finding.verdict, message=figures)
            SubElement(case, "system-out").text = figures
        SubElement(suite, "system-out").text = "\n".join(
            map(
                printable,
                filter(None, (sides_sentence(outcome), verdict_sentence(outcome), *explanations(outcome), outcome.url)),
            )
        )
    for attribute, path in (("tests", "testcase"), ("failures", "*/failure"), ("errors", "*/error")):
        suite.set(attribute, str(len(suite.findall(path))))
    root = Element("testsuites", suite.attrib)
    root.append(suite)
    indent(root)
    return '<?xml version="1.0" encoding="utf-8"?>\n' + tostring(root, encoding="unicode") + "\n"


def _properties(outcome: Comparison | ProblemDetails) -> Labels:
    if isinstance(outcome, ProblemDetails):
        return {}
    named = {"checkpoint": outcome.checkpoint_name, "baseline": baseline_text(outcome), "url": outcome.url}
    return {f"flatness.{name}": value for name, value in named.items() if value}


def _table(table: Table) -> str:
    lines = (table.columns, ("---", *["---:"] * (len(table.columns) - 1)), *table.rows)
    return "\n".join(f"| {' | '.join(line)} |" for line in lines).replace("| regressed |", "| **regressed** |")


def _name(text: str) -> str:
    """Of a file or a class, for a table's cell."""
    return text if text.isdecimal() else _code(text).replace("|", "\\|")


def _text(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|&~@#$])", r"\\\1", printable(text))


def _code(text: str) -> str:
    """In a code span nothing is markup, a link or a mention."""
    fence = "`" * (max(map(len, re.findall("`+", text)), default=0) + 1)
    return f"{fence} {printable(text).replace('<', '‹').replace('>', '›')} {fence}"
