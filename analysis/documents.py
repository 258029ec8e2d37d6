"""The two documents that show a whole report: README.md and report.tex."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from analysis.figures.style import Chart
from analysis.grouping import distinct, group_by
from analysis.methods import METHODS
from analysis.study import Study
from analysis.tables.table import Table
from analysis.text import count, latex, markdown
from analysis.variants import ALWAYS_NAMED, DATASET, Variant, show

SIGNATURE = "<!-- Written by `patchmerger report` from the study's records. Do not edit. -->"
Section = Sequence[Table | Chart]
COLUMN_CHARACTERS = 56  # of a table's small type, across one of two columns

_PREAMBLE = r"""%% Written from the records. Compile it in this folder, with pdflatex.
\documentclass[%s]{article}
\usepackage[margin=0.72in]{geometry}
\usepackage{booktabs,graphicx,longtable}
\setlength{\tabcolsep}{4pt}
\renewcommand{\floatpagefraction}{0.85}
\setlength{\belowcaptionskip}{4pt}
\begin{document}"""


def readme(study: Study, notes: list[str], sections: list[Section], is_ranked: bool) -> str:
    """A ranked report opens with its table, so its overview comes with the set-up."""
    descriptions = distinct(plan.description for plan in study.records.plans)
    blocks = [SIGNATURE, f"# {markdown(study.records.study)}", *map(markdown, descriptions)]
    blocks.append("\n".join(f"- **{markdown(note)}**" for note in notes))
    blocks += [] if is_ranked else [_overview(study)]
    for section in sections:
        blocks.append(f"## {markdown(section[0].title)}")
        blocks += map(_markdown_item, section)
    if study.results:
        facts = "\n".join(f"- {markdown(fact)}" for fact in _set_up(study))
        pooled = "The pooled numbers, with their exact bounds, are in [ranking.csv](ranking.csv)."
        blocks.append("## Set-up")
        blocks += [_overview(study), pooled, _folded("Settings", facts)] if is_ranked else [facts]
    return "\n\n".join(block for block in blocks if block) + "\n"


def _folded(summary: str, content: str) -> str:
    return f"<details><summary>{summary}</summary>\n\n{content}\n\n</details>"


def _overview(study: Study) -> str:
    if not study.results:
        return "No run has finished yet."
    variants = count(len(study.results), "variant")
    finished = sum(len(result.variant.runs) for result in study.results)
    extent = f"from {count(finished, 'finished run')}" if finished else "with no accuracy"
    each_run = " (each run's in [runs.csv](runs.csv))" * study.has_accuracy
    return (
        f"This report has {variants}, {extent}. One multiply-add counts as one FLOP. "
        'In a name, "block 3" means that three '
        "blocks see every token, M is the number of tokens that go on, and "
        '"within 50%" is a budget of FLOPs. The numbers '
        f"are also in [summary.csv](summary.csv){each_run} and, as LaTeX macros, in "
        "[macros.tex](tables/macros.tex). [report.tex](report.tex) has each table and figure as a "
        "float, with its caption."
    )


def _markdown_item(item: Table | Chart) -> str:
    name = item.name
    if isinstance(item, Table):
        table = f"{item.markdown()}\n[Markdown](tables/{name}.md), [LaTeX](tables/{name}.tex)"
        return _folded(count(len(item.rows), "row"), table) if item.is_folded else table
    image = f'<img src="figures/{name}.png" width="480" alt="{name.replace("_", " ")}">'
    return f"{image}\n\n" + f"{markdown(item.caption)} [PDF](figures/{name}.pdf)".strip()


def _set_up(study: Study) -> Iterator[str]:
    variants = [result.variant for result in study.results]
    for name, users in group_by(variants, lambda variant: variant.dataset).items():
        data = users[0].data
        split = "a part held out of train" if data.eval_split == "holdout" else data.eval_split
        split = "those that were not trained on" if split == "rest" else split
        facts = [
            data.num_classes
            and f"{data.num_classes:,} classes (chance {100 / data.num_classes:.3g}%)",
            data.train_images and count(data.train_images, "training image"),
            data.eval_images and f"evaluated on {count(data.eval_images, 'image')} of {split}",
            data.skipped_images and f"{count(data.skipped_images, 'unreadable image')} skipped",
            data.fingerprint and f"fingerprint {data.fingerprint[:12]}",
        ]
        yield f"Data: {', '.join(str(fact) for fact in [name, *facts] if fact)}."

    runs = [run for variant in variants for run in variant.runs]
    if hardware := sorted({str(run.provenance.get("hardware") or "") for run in runs} - {""}):
        yield f"The runs used {'; '.join(hardware)}. Accuracy is measured after the last step."
    precisions = Counter(run.precision for run in runs if run.precision)
    if len(precisions) > 1:
        each = [f"{count(number, 'run')} in {name}" for name, number in sorted(precisions.items())]
        yield f"The precision varies, so differences also include rounding: {', '.join(each)}."
    elif precisions:
        yield f"Precision: {next(iter(precisions))}."
    if tuned := study.options.tuned:
        yield f"These were tuned for each method, and summary.csv lists them: {', '.join(tuned)}."
    for key in study.design.varying:
        unnamed = [v for v in variants if key not in v.varied and not v.is_reducer_key(key)]
        if key not in ALWAYS_NAMED and unnamed and (shared := _shared(unnamed, [key])):
            yield f"A name that does not say otherwise has {shared}."
    merged = (variant for variant in variants if not variant.is_plain)
    for family, users in group_by(merged, study.names.family).items():
        own = [key for key in users[0].settings if study.design.is_reducer_key(key)]
        settings = _shared(users, own)
        if settings != f"reducer={users[0].reducer}" or users[0].reducer not in METHODS:
            yield f"{family}: {settings}."
    yield f"Shared settings: {_shared(variants, variants[0].settings.keys() - {DATASET})}."


def _shared(variants: list[Variant], keys: Iterable[str]) -> str:
    return ", ".join(
        f"{key}={show(value)}"
        for key in sorted(keys)
        if (value := variants[0].settings.get(key)) is not None
        if all(variant.settings.get(key) == value for variant in variants)
    )


def latex_document(title: str, items: Iterable[Table | Chart], two_columns: bool = False) -> str:
    """Write a document with each table and figure as a float, to compile or to copy from."""
    heading = rf"\section*{{{latex(title)}}}"
    blocks = [
        _PREAMBLE % ("twocolumn" if two_columns else "onecolumn"),
        rf"\twocolumn[{{{heading}\medskip}}]" if two_columns else heading,
    ]
    for item in items:
        caption = rf"\caption{{{latex(_joined(item.title, item.caption))}}}"
        if isinstance(item, Chart):
            kind = "figure"
            body = [rf"\includegraphics{{figures/{item.name}.pdf}}", caption]
        elif item.is_long:
            heading = rf"\paragraph{{{latex(item.title)}}} {latex(item.caption)}"
            blocks.append(rf"\clearpage{heading}{{\small\input{{tables/{item.name}}}}}")
            continue
        else:
            kind = "table*" if two_columns and item.characters > COLUMN_CHARACTERS else "table"
            body = [caption, rf"\small\input{{tables/{item.name}}}"]
        # A page of floats can hold more than LaTeX keeps waiting, unless each may stay in place.
        where = "[tp]" if kind == "table*" else "[!htb]"
        label = rf"\label{{{kind[:3]}:{item.name}}}"
        lines = [rf"\begin{{{kind}}}{where}\centering", *body, label, rf"\end{{{kind}}}"]
        blocks.append("\n".join(lines))
    return "\n\n".join([*blocks, "\\end{document}\n"])


def _joined(title: str, caption: str) -> str:
    return f"{title}{'' if title.endswith(('.', '?', '!')) else '.'} {caption}".strip()
