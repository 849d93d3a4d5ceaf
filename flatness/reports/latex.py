"""A study's or a ranking's main table for a paper. It needs the package booktabs."""

import re
import unicodedata

from flatness.errors import printable
from flatness.reports.rankings import ranking_tables
from flatness.reports.studies import BY_METHOD, left_out, study_tables
from flatness.reports.wording import Table
from flatness.schema.rankings import Ranking
from flatness.schema.studies import StudyResult

_GREEK = {"ε": "varepsilon", "λ": "lambda"}  # where Unicode's name is not LaTeX's
ESCAPES = str.maketrans(
    {
        **{character: f"\\{character}" for character in "&%$#_{}"},
        **{character: f"{{{character}}}" for character in "[*"},  # after a row's end, these would be its arguments
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "–": "--",
        **{
            letter: f"$\\{_GREEK.get(letter) or unicodedata.name(letter).split()[-1].lower()}$"
            for letter in "αβγδεζηθικλμνξπρστυφχψω"
        },
        "∞": r"$_\infty$",
    }
)
NUMBER = r"[-+]?\d+(?:\.\d+)?"
FIGURE = re.compile(rf"({NUMBER})(%| pt)?(?: \(({NUMBER})(?:%| pt)? to ({NUMBER})(?:%| pt)?\))?")


def as_latex(outcome: StudyResult | Ranking) -> str:
    """Methods over their seeds, where a study has those."""
    first, *others = study_tables(outcome) if isinstance(outcome, StudyResult) else ranking_tables(outcome)
    table = next((each for each in others if each.title.startswith(BY_METHOD)), first)
    sentences, rows = [f"{title}." for title in dict.fromkeys((first.title, table.title))], table.rows
    if isinstance(outcome, StudyResult):
        sentences += [left_out(outcome), "The study is unfinished." * (not outcome.final)]
        if table is not first and all(len(run.checkpoints) == 1 for run in outcome.runs):
            rows = [row for row in rows if not row[1].startswith("last")]  # they repeat the best
    if any(" to " in cell for row in rows for cell in row if FIGURE.fullmatch(cell)):
        sentences.append("Small numbers are the ends of 95% intervals.")
    return _typeset(Table(" ".join(filter(None, sentences)), table.columns, rows))


def _typeset(table: Table) -> str:
    filled = [place for place in range(len(table.columns)) if any(row[place] not in ("", "–") for row in table.rows)]
    head = (rf"\shortstack{{{_text(table.columns[place]).replace(' ', chr(92) * 2, 1)}}}" for place in filled)
    rows = ([_cell(row[place]) for place in filled] for row in table.rows)
    sides = "".join("c" if any(FIGURE.fullmatch(row[place]) for row in table.rows) else "l" for place in filled)
    lines = [
        r"\begin{table}",
        r"\centering\footnotesize\setlength{\tabcolsep}{3pt}\renewcommand{\arraystretch}{1.3}",
        rf"\caption{{{_text(table.title)}}}",
        rf"\begin{{tabular}}{{{sides}}}",
        r"\toprule",
        " & ".join(head) + r" \\",
        r"\midrule",
        *(" & ".join(row) + r" \\" for row in rows),
        r"\bottomrule",
        r"\end{tabular}",
        r"\end{table}",
    ]
    return "\n".join(lines) + "\n"


def _cell(text: str) -> str:
    """An interval's ends stand below and above its value."""
    if not (match := FIGURE.fullmatch(text)):
        return _text(text)
    value, unit, low, high = match.groups()
    return f"${value}{f'_{{{low}}}^{{{high}}}' if low else ''}${_text(unit or '')}"


def _text(text: str) -> str:
    return printable(text).translate(ESCAPES)
