"""LaTeX macros, so that a paper's numbers come from the records."""

import re
import unicodedata

from analysis.comparisons import find_matchups
from analysis.methods import Role
from analysis.results import Result
from analysis.statistics import Estimate
from analysis.study import Study
from analysis.tables import cells
from analysis.text import latex

_DIGITS = ("Zero", "One", "Two", "Three", "Four", "Five", "Six", "Seven", "Eight", "Nine")
_MEAN = "a mean of "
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
            for name, value in _numbers_of(study, result).items()
            if value is not None
        ]

    lines += [
        f"% For any variant, use \\{prefix}Result{{key}}{{field}}. A key may be a pair: A vs B.",
        _LOOKUP.replace("PREFIX", prefix),
    ]
    keys = _keys(study)
    entries = {key: _numbers_of(study, result) for result, key in keys.items()} | {
        f"{keys[ours]} vs {keys[theirs]}": _numbers_between(study, ours, theirs)
        for ours, theirs in find_matchups(study)
        if ours.score and theirs.score
    }
    lines += [
        f"\\expandafter\\def\\csname {prefix}:{key}:{name}\\endcsname{{{latex(value)}}}"
        for key, numbers in entries.items()
        for name, value in numbers.items()
        if value is not None
    ]
    return "\n".join([*lines, ""])


def _headline(study: Study) -> dict[str, Result]:
    """Choose the costliest unmerged model that has merged variants, and the most typical one."""
    merged = [result for result in study.results if not result.variant.is_plain]
    baselines = [result.baseline for result in merged if result.baseline]
    plain = baselines or [result for result in study.results if result.variant.is_plain]
    if not plain:
        return {}
    unmerged = max(plain, key=lambda result: result.macs)
    ours = [result for result in merged if result.baseline is unmerged]
    ours = [result for result in ours if result.variant.role == Role.SUBJECT] or ours
    ours = [result for result in ours if result.score] or ours  # in a study that is unfinished
    return {"Unmerged": unmerged} | ({"Merged": study.most_typical(ours)} if ours else {})


def _keys(study: Study) -> dict[Result, str]:
    """Return each result's key, in the characters that a command's name may have."""
    keys: dict[str, Result] = {}
    for result in map(study.result, study.design.variants):  # No key depends on `include`.
        key = re.sub(r"[^A-Za-z0-9@=.,:-]+", " ", result.label).strip()
        while key in keys:
            key += "+"
        keys[key] = result
    return {result: key for key, result in keys.items() if result in study.results}


def _prefix(study_name: str) -> str:
    """Return the study's name in the letters that a LaTeX command may have."""
    plain = unicodedata.normalize("NFKD", study_name).encode("ascii", "ignore").decode()
    words = re.findall(r"[A-Za-z]+|[0-9]", plain)
    return "".join(_DIGITS[int(w)] if w.isdigit() else w.capitalize() for w in words) or "Study"


def _numbers_of(study: Study, result: Result) -> dict[str, str | None]:
    """Return a result's fields. One that the records do not hold is None, and gets no macro."""
    numbers = {
        "Name": result.name,
        "Flops": cells.cost(result, study.flops_scale, _MEAN),
        "Saved": cells.saved(result, _MEAN),
        "Params": cells.millions(result.variant.cost.params),
    }
    if score := result.score:
        numbers |= {"Seeds": str(len(result.evaluations)), "Top": f"{score.value:.2f}"}
        numbers["TopCI"] = None if score.half_width is None else f"{score.half_width:.2f}"
    numbers |= _difference("Change", result.change)
    if result.baseline and (paired := result.paired_seeds(result.baseline)):
        numbers["ChangeSeeds"] = str(len(paired))
    if result.agreement:
        numbers["Agreement"] = cells.percent(result.agreement.value)
    return numbers | {"Speedup": _speedup(study, result, result.baseline)}


def _numbers_between(study: Study, ours: Result, theirs: Result) -> dict[str, str | None]:
    share, paired = cells.percent(100 * ours.macs / theirs.macs), ours.paired_seeds(theirs)
    return {
        "FlopsShare": cells.relative_cost(share, ours, theirs, mark=_MEAN),
        "LeadSeeds": str(len(paired)) if paired else None,
        "Speedup": _speedup(study, ours, theirs),
        **_difference("Lead", ours.minus(theirs)),
        **_difference("AgreementLead", ours.agreement_minus(theirs)),
    }


def _difference(name: str, estimate: Estimate | None) -> dict[str, str]:
    if estimate is None:
        return {}
    numbers = {name: cells.signed(estimate.value)}
    if estimate.interval:
        numbers[f"{name}Low"], numbers[f"{name}High"] = map(cells.signed, estimate.interval)
        direction = "higher" if estimate.value > 0 else "lower"
        numbers[f"{name}Verdict"] = direction if estimate.excludes_zero else "within the noise"
    return numbers


def _speedup(study: Study, ours: Result, theirs: Result | None) -> str | None:
    """Compare speeds with the setup that timed the most variants, as summary.csv does."""
    return cells.ratio(ours.speedup_over(theirs, next(iter(study.setups), None)))
