"""Fonts, and fitting any text into a width. Widths are in ems: multiples of the font's size."""

import re
from collections.abc import Iterable
from functools import cache, lru_cache
from itertools import accumulate, takewhile

from matplotlib import font_manager
from matplotlib.ft2font import FT2Font

from flatness.decisions.studies.runs import grouped

FONT = "DejaVu Sans"  # matplotlib brings it
POINTS = 9
EM = POINTS / 72  # inches
NAME_EMS = 17  # in a legend, a caption or a title
SLACK = 1.04  # for kerning, and for a viewer's own font
CJK_FILES = re.compile(r"wqy-|NotoSansCJK-Regular|SourceHanSans\w*-Regular|Arial Unicode|msyh\.|malgun\.", re.I)


@cache
def families() -> list[str]:
    """Fonts for Chinese, Japanese and Korean are sought on disk, as matplotlib's list may be older than they are."""
    paths = sorted(filter(CJK_FILES.search, font_manager.findSystemFonts()))
    for path in paths:
        font_manager.fontManager.addfont(path)
    return [FONT, *(FT2Font(path).family_name for path in paths), "sans-serif"]


@lru_cache(4096)
def _advance(character: str) -> float:
    font = font_manager.get_font(font_manager.findfont(FONT))
    font.set_size(100, 72)
    is_known = font.get_char_index(ord(character))
    return SLACK * (font.load_char(ord(character)).linearHoriAdvance / 2**16 / 100 if is_known else 1)


def width(text: str) -> float:
    return max(sum(map(_advance, line)) for line in text.split("\n"))


def _start(text: str, ems: float) -> str:
    return text[: sum(reached <= ems for reached in accumulate(map(_advance, text)))]


def elided(text: str, ems: float) -> str:
    """One line, without its middle if it is too long."""
    text = "".join(each if each.isprintable() else " " for each in text)
    half = (ems - 1) / 2
    return text if width(text) <= ems else f"{_start(text, half)}…{_start(text[::-1], half)[::-1]}"


def shortened(names: Iterable[str], ems: float = NAME_EMS) -> dict[str, str]:
    """Names that would become the same are shown from where they part, and numbered if that is not enough."""
    short = {name: elided(name, ems) for name in names}
    for alike in _confused(short):
        shared = sum(takewhile(bool, (len({*letters}) == 1 for letters in zip(*alike, strict=False))))
        short |= {name: elided(f"…{name[max(shared - 3, 0) :]}", ems) for name in alike}
    for number, name in enumerate((name for alike in _confused(short) for name in alike), 1):
        short[name] = f"{elided(short[name], ems - 3)} #{number}"
    return short


def _confused(short: dict[str, str]) -> list[list[str]]:
    return [alike for alike in grouped(short, short.__getitem__).values() if len(alike) > 1]


def wrapped(text: str, ems: float) -> str:
    lines, text = [], text.strip()
    while (line := _start(text, ems)) != text:
        whole_words = text[: len(line) + 1].rpartition(" ")[0]
        line = whole_words or line[: max(map(line.rfind, "./_-")) + 1] or line
        lines.append(line)
        text = text[len(line) :].lstrip()
    return "\n".join([*lines, text])
