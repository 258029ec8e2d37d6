"""Generated tables and numbers inside hand-written pages, so that they cannot drift.

A table stands between `<!-- include paper_figures/… -->` and `<!-- end -->`, each on a line of its
own. A number stands in `<span title="STUDY: VARIANT: FIELDS">…</span>`. VARIANT may be `A vs B`,
and `A at 128 px` is A evaluated at that size. FIELDS is text in which each name of
`analysis.numbers` gives way to its value.
"""

import html
import re
from functools import cache
from pathlib import Path

from analysis.errors import RecordError
from analysis.numbers import numbers_between, numbers_of
from analysis.records import load_records
from analysis.study import Study

_BLOCK = re.compile(r"^(<!-- include (\S+) -->\n).*?^(?=<!-- end -->)", re.MULTILINE | re.DOTALL)
_NUMBER = re.compile(r'(<span title="([^"]*)">)[^<]*(?=</span>)')
_FIELD = re.compile(r"[A-Z][A-Za-z]+")
# Shorthand for a value with its interval.
_WITH_INTERVAL = re.compile(r"(\w+) \[\]")


def stale_pages(root: Path) -> dict[Path, str]:
    """Each page whose tables or numbers are out of date, with the text that it should have."""

    @cache
    def study(name: str) -> Study:
        return Study(load_records(root / "experiments" / "results" / f"{name}.jsonl"))

    def table(block: re.Match[str]) -> str:
        return f"{block[1]}{(root / block[2]).read_text(encoding='utf-8')}\n"

    def number(span: re.Match[str]) -> str:
        if len(parts := span[2].split(": ")) != 3:
            raise RecordError(f"{span[2]!r} is not of the form STUDY: VARIANT: FIELDS")
        name, subject, template = parts
        return span[1] + html.escape(_filled(study(name), subject, template))

    stale = {}
    for page in [root / "README.md", *sorted(root.glob("docs/*.md"))]:
        text = page.read_text(encoding="utf-8")
        try:
            filled = _NUMBER.sub(number, _BLOCK.sub(table, text))
        except RecordError as error:
            raise RecordError(f"{page.name}: {error}") from error
        if filled != text:
            stale[page] = filled
    return stale


def _filled(study: Study, subject: str, template: str) -> str:
    known = {result.label: result for result in study.results}
    known |= {f"{r.label} at {r.size} px": r for r in study.results_at_all_sizes}
    labels = subject.split(" vs ", maxsplit=1)
    if unknown := [label for label in labels if label not in known]:
        raise RecordError(f"the study {study.records.study} has no variant {unknown[0]!r}")
    ours, *theirs = (known[label] for label in labels)
    numbers = numbers_between(study, ours, *theirs) if theirs else numbers_of(study, ours)

    def value(field: re.Match[str]) -> str:
        if field[0] not in numbers:
            raise RecordError(f"the records give {subject!r} no {field[0]}: {', '.join(numbers)}")
        return numbers[field[0]]

    return _FIELD.sub(value, _WITH_INTERVAL.sub(r"\1 [\1Low, \1High]", template))
