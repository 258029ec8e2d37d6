"""Write a table of text cells in Markdown, LaTeX or plain text, and a DataFrame as CSV."""

import textwrap
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import groupby, starmap, zip_longest
from typing import Generic, TypeVar

import pandas as pd
from tabulate import tabulate

from analysis import text
from analysis.variants import Value, show

Row = TypeVar("Row")
BLANK = "–"
PAGE_LINES = 50
PAGE_CHARACTERS = 110  # across 7 inches of 9 pt type


class Bold(str):
    """The text of a cell that is set in bold."""


@dataclass(frozen=True)
class Column(Generic[Row]):
    heading: str
    cell: Callable[[Row], str | None]
    is_text: bool = False
    span: str = ""
    """A heading above its own, which it shares with its neighbours."""


@dataclass(frozen=True)
class Table:
    name: str
    title: str
    caption: str
    headings: list[str]
    alignment: str
    groups: list[list[list[str]]]
    """Rows of cells, in groups that LaTeX sets apart."""
    group_titles: Sequence[str] = ()
    spans: Sequence[str] = ()
    is_folded: bool = False
    """Whether a README shows it only on a click."""

    @classmethod
    def build(
        cls,
        name: str,
        title: str,
        caption: str,
        columns: Sequence[Column[Row]],
        groups: Iterable[Sequence[Row]],
        group_titles: Sequence[str] = (),
    ) -> "Table":
        """Fill in the cells, leaving out any column that has none."""
        groups = list(groups)
        titles = [title for title, group in zip(group_titles, groups, strict=False) if group]
        groups = [group for group in groups if group]
        used = [c for c in columns if any(c.cell(row) for group in groups for row in group)]
        cells = [[[c.cell(row) or BLANK for c in used] for row in group] for group in groups]
        alignment = "".join("l" if column.is_text else "r" for column in used)
        headings, spans = [c.heading for c in used], [c.span for c in used]
        return cls(name, title, caption, headings, alignment, cells, titles, spans)

    @property
    def rows(self) -> list[list[str]]:
        return [row for group in self.groups for row in group]

    @property
    def characters(self) -> int:
        """Its width in LaTeX."""
        return sum(width + 2 for width in self._latex_widths())

    @property
    def is_long(self) -> bool:
        """Whether LaTeX needs more than a page for it."""
        limits = self._latex_widths()
        lines = sum(max(map(len, map(_wrapped, row, limits))) for row in self.rows)
        return lines + len(self.group_titles) > PAGE_LINES

    def markdown(self) -> str:
        rule = [":--" if side == "l" else "--:" for side in self.alignment]
        head = [
            f"{text.markdown(span)}<br>" * bool(span) + text.markdown(heading)
            for span, heading in zip_longest(self.spans, self.headings, fillvalue="")
        ]
        body = []
        for title, group in self._titled_groups():
            body += [self._title_row(f"***{text.markdown(title).strip()}***")] * bool(title)
            body += [list(map(_markdown_cell, row)) for row in group]
        lines = [f"| {' | '.join(row)} |" for row in [head, rule, *body]]
        return "\n".join([text.markdown(self.caption), "", *lines, ""])

    def latex(self) -> str:
        limits = self._latex_widths()

        def line(row: list[str]) -> str:
            return " & ".join(map(_latex_cell, row, limits)) + " \\\\\n"

        def block(title: str, group: list[list[str]]) -> str:
            heading = rf"\multicolumn{{{len(limits)}}}{{@{{}}l}}{{\emph{{{text.latex(title)}}}}}"
            return f"{heading} \\\\\n" * bool(title) + "".join(map(line, group))

        is_long, is_wide = self.is_long, self.characters > PAGE_CHARACTERS
        environment = "longtable" if is_long else "tabular"
        packages = "booktabs and longtable" if is_long else "booktabs"
        return "".join(
            [
                f"% {text.latex(self.title)}. {text.latex(self.caption)}\n% Needs {packages}.\n",
                "{\\footnotesize\\setlength{\\tabcolsep}{4pt}%\n" * is_wide,
                f"\\begin{{{environment}}}{{@{{}}{self.alignment}@{{}}}}\n",
                f"\\toprule\n{self._latex_spans()}{line(self.headings)}\\midrule\n",
                "\\endhead\n" * is_long,
                "\\addlinespace\n".join(starmap(block, self._titled_groups())),
                f"\\bottomrule\n\\end{{{environment}}}{'}' * is_wide}\n",
            ]
        )

    def plain(self, most_rows: int) -> str:
        """Return aligned columns in ASCII punctuation, which any terminal can print."""
        to_ascii = str.maketrans({"±": "+-", "−": "-", BLANK: "-", "†": "*", "“": '"', "”": '"'})
        body = [
            row
            for title, group in self._titled_groups()
            for row in [self._title_row(f"[{title}]")] * bool(title) + group
        ]
        above = [[span.partition(" ")[0] for span in self.spans]] * any(self.spans)
        shown = [*above, self.headings, *body[:most_rows]]
        rows = [[text.printable(cell).translate(to_ascii) for cell in row] for row in shown]
        sides = ["left" if side == "l" else "right" for side in self.alignment]
        lines = [tabulate(rows, tablefmt="plain", colalign=sides, disable_numparse=True)]
        if len(body) > most_rows:
            lines.append(f"... and {len(body) - most_rows} more in summary.csv")
        return "\n".join([*lines, *textwrap.wrap(self.caption.translate(to_ascii), 100)])

    def _titled_groups(self) -> list[tuple[str, list[list[str]]]]:
        return list(zip(self.group_titles or [""] * len(self.groups), self.groups, strict=True))

    def _title_row(self, title: str) -> list[str]:
        """Put a group's title in the column of names."""
        place = self.alignment.index("l") if "l" in self.alignment else 0
        return [title if index == place else "" for index in range(len(self.headings))]

    def _latex_spans(self) -> str:
        if not any(self.spans):
            return ""
        cells, rules, last = [], [], 0
        for span, columns in groupby(self.spans):
            first, last = last + 1, last + len(list(columns))
            cells.append(rf"\multicolumn{{{last - first + 1}}}{{c}}{{{text.latex(span)}}}")
            rules += [rf"\cmidrule(lr){{{first}-{last}}}"] * bool(span)
        return f"{' & '.join(cells)} \\\\\n{''.join(rules)}\n"

    def _latex_widths(self) -> list[int]:
        """Return how many characters each column may take. Names wrap on a narrow page."""
        widths = [max(map(len, column)) for column in zip(self.headings, *self.rows, strict=True)]
        names = [index for index, side in enumerate(self.alignment) if side == "l"]
        while names and sum(widths) + 2 * len(widths) > PAGE_CHARACTERS:
            widest = max(names, key=widths.__getitem__)
            if widths[widest] <= 20:
                break
            widths[widest] -= 1
        return widths


def as_csv(frame: pd.DataFrame) -> str:
    """Write numbers with six significant digits, and no text that a spreadsheet would run."""

    def cell(value: Value) -> str:
        if isinstance(value, float) and value.is_integer():
            value = int(value)  # pandas makes floats of whole numbers beside a gap.
        return show(value) if isinstance(value, int | float) else text.spreadsheet(show(value))

    cells = frame.astype(object).map(cell, na_action="ignore").rename(columns=text.spreadsheet)
    return cells.to_csv(index=False, lineterminator="\n")


def _markdown_cell(cell: str) -> str:
    return f"**{text.markdown(cell).strip()}**" if isinstance(cell, Bold) else text.markdown(cell)


def _wrapped(cell: str, width: int) -> list[str]:
    return textwrap.wrap(cell, width, break_long_words=False, break_on_hyphens=False)


def _latex_cell(cell: str, width: int) -> str:
    lines = _wrapped(cell, width)
    form = r"\textbf{{{}}}" if isinstance(cell, Bold) else "{}"
    content = r"\\\quad ".join(form.format(text.latex(line)) for line in lines)
    return rf"\begin{{tabular}}[t]{{@{{}}l@{{}}}}{content}\end{{tabular}}" if lines[1:] else content
