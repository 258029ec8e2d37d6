"""LaTeX macros, so that a paper's numbers come from the records."""

import re
import unicodedata

from analysis.numbers import numbers_between, numbers_of
from analysis.results import Result
from analysis.rivals import find_matchups
from analysis.study import Study
from analysis.text import latex

_DIGITS = ("Zero", "One", "Two", "Three", "Four", "Five", "Six", "Seven", "Eight", "Nine")
_LOOKUP = r"""\newcommand{\PREFIXResult}[2]{%
  \ifcsname PREFIX:#1:#2\endcsname\csname PREFIX:#1:#2\endcsname
  \else\errmessage{PREFIXResult has no field #2 for #1}\fi}"""


def macros_tex(study: Study) -> str:
    prefix = _prefix(study.records.study)
    lines = [
        f"% Numbers of the study {latex(study.records.study)}. Flops are in \\{prefix}FlopsUnit.",
        f"\\newcommand{{\\{prefix}FlopsUnit}}{{{study.flops_unit}}}",
    ]
    for role, result in _headline(study).items():
        lines += [
            f"\\newcommand{{\\{prefix}{role}{name}}}{{{latex(value)}}}"
            for name, value in numbers_of(study, result).items()
        ]

    lines += [
        f"% Any variant's: \\{prefix}Result{{key}}{{field}}. A key may be a pair, as in A vs B.",
        _LOOKUP.replace("PREFIX", prefix),
    ]
    keys = _keys(study)
    entries = {key: numbers_of(study, result) for result, key in keys.items()} | {
        f"{keys[ours]} vs {keys[theirs]}": numbers_between(study, ours, theirs)
        for ours, theirs in find_matchups(study)
        if ours.top1 and theirs.top1
    }
    lines += [
        f"\\expandafter\\def\\csname {prefix}:{key}:{name}\\endcsname{{{latex(value)}}}"
        for key, numbers in entries.items()
        for name, value in numbers.items()
    ]
    return "\n".join([*lines, ""])


def _headline(study: Study) -> dict[str, Result]:
    """The costliest unmerged model that has reducers, and its most usual one."""
    merged = [result for result in study.results if not result.variant.is_plain]
    references = [result.reference for result in merged if result.reference]
    plain = references or [result for result in study.results if result.variant.is_plain]
    if not plain:
        return {}
    unmerged = max(plain, key=lambda result: result.macs)
    ours = [result for result in merged if result.reference is unmerged]
    ours = [result for result in ours if result.variant.reducer == "patchmerger"] or ours
    ours = [result for result in ours if result.top1] or ours  # in a study that is unfinished
    return {"Unmerged": unmerged} | ({"Merged": study.most_usual(ours)} if ours else {})


def _keys(study: Study) -> dict[Result, str]:
    """Each result's label, in the characters that a command's name may have."""
    keys: dict[str, Result] = {}
    for result in study.results:
        key = re.sub(r"[^A-Za-z0-9@=.,:-]+", " ", result.label).strip()
        while key in keys:
            key += "+"
        keys[key] = result
    return {result: key for key, result in keys.items()}


def _prefix(study_name: str) -> str:
    """The study's name in the letters that a LaTeX command may have."""
    plain = unicodedata.normalize("NFKD", study_name).encode("ascii", "ignore").decode()
    words = re.findall(r"[A-Za-z]+|[0-9]", plain)
    return "".join(_DIGITS[int(w)] if w.isdigit() else w.capitalize() for w in words) or "Study"
