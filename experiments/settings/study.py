"""A study file, with the command line's overrides applied."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field, field_validator

from analysis.metrics import DEFAULT_METRIC, METRICS
from experiments.datasets import NAMED_SOURCES, is_factory
from experiments.errors import UserError
from experiments.settings.tables import INCIDENTAL, TABLES, WEIGHTS_KEYS, Section
from experiments.settings.toml_file import assignments, parse_value, read_toml, resolve_path
from vit.pretrained.files import is_hub_name
from vit.validation import SettingError, field_schemas, unknown, validate

SHIPPED_STUDIES = Path(__file__).parents[1] / "studies"
PATH_KEYS = ("data.source", "data.cache_dir")
# Any other dataset's name gives way to a folder of that name, which a study may have long meant.
RESERVED_SOURCES = ("fashion", "imagenette", "imagenet")
_OTHER_TABLES = ("grid", "sweep", "report", "compare")
# The JSON schema of each dotted key of a run's settings.
KEYS: dict[str, dict[str, Any]] = {"model.size": {"type": "string"}} | {
    f"{name}.{key}": schema
    for name in TABLES
    for key, schema in field_schemas(TABLES[name]).items()
}

Axes = dict[str, list[Any]]


class StudyHeader(Section):
    """What holds for the whole study."""

    description: str = ""
    """The text that opens the report."""
    cost: str = ""
    """What the study takes to run, for `make help`."""
    committed_from_copy: bool = False
    """The committed records used a copy of the data that a download may not match."""
    seeds: list[Annotated[int, Field(ge=0)]] = Field(default=[0], min_length=1)
    """Each variant is trained once with each of these seeds, unless its grid has its own."""
    skip_impossible: bool = False
    """Leave out grid points such as M > N, and say how many."""


class ReportSettings(Section):
    """How results are shown. It is in no id, so changing it trains nothing again."""

    metric: str = Field(
        default=DEFAULT_METRIC, description=f"What tables and figures show: {', '.join(METRICS)}."
    )
    margin: float | None = Field(default=None, gt=0)
    """A comparison says "no loss" where its interval rules out a loss this large."""
    tuned: list[str] = Field(default=[])
    """Settings that were chosen for each method, such as ["train.lr"]. Variants are named and
    compared as if these were alike."""
    labels: dict[str, str] = Field(default={})
    """Your own names, such as { patchmerger = "Ours" }. A key is a `variant` of summary.csv, a
    grid's name, a method, a pretrained model, or a pattern for variants, such as "P8 *"."""
    include: list[str] = Field(default=[])
    """Show only these variants, named as the keys of `labels` are."""
    focus: list[str] = Field(default=[])
    """Stress these variants. They are bold in tables, and the others are faint in figures."""
    ranking: list[str] = Field(default=[])
    """Names of grids. The report then opens with one table that ranks the first grid's methods over
    all backbones, and lists the other grids' below them."""
    width: float = Field(default=3.4, ge=2, le=20)
    """The width of figures, in inches."""
    notes: bool = False
    """Print each figure's caption in its image."""
    figures: bool = True
    """Draw figures. Otherwise the report has tables alone."""

    @field_validator("labels")
    @classmethod
    def _check_labels(cls, labels: dict[str, str]) -> dict[str, str]:
        for key, text in labels.items():
            if not text.strip():
                raise ValueError(f"report.labels gives {key!r} an empty name")
        return labels

    @field_validator("metric")
    @classmethod
    def _check_metric(cls, name: str) -> str:
        if name not in METRICS:
            raise ValueError(unknown("metric", name, METRICS))
        return name

    @field_validator("tuned")
    @classmethod
    def _check_tuned(cls, keys: list[str]) -> list[str]:
        return [full_key(key).removeprefix("model.") for key in keys]


class CompareSettings(Section):
    """Differences that the report is to show, chosen before any result."""

    title: str = Field(min_length=1)
    """The question that the comparison answers."""
    these: list[str] = Field(min_length=1)
    """The names of the grids to compare."""
    against: str
    """The name of the grid that they are measured from."""


@dataclass(frozen=True)
class Grid:
    axes: Axes
    names: tuple[str, ...] = ()
    seeds: tuple[int, ...] = ()  # if any, in place of the study's


@dataclass(frozen=True)
class StudyFile:
    name: str
    path: Path
    header: StudyHeader
    base: dict[str, Any]
    grids: list[Grid]
    report: ReportSettings
    comparisons: list[CompareSettings]
    overrides: Axes = field(default_factory=dict)  # they win over every grid
    only: tuple[str, ...] = ()  # if any, the names of the grids to run
    sweep: Axes = field(default_factory=dict)  # every grid wins over them
    found: dict[str, Any] = field(default_factory=dict)  # what searches need not find again

    @property
    def grid_names(self) -> list[str]:
        return list(dict.fromkeys(name for grid in self.grids for name in grid.names))

    @property
    def is_as_shipped(self) -> bool:
        """A shipped study, with nothing overridden that decides what a run computes."""
        incidental = {f"{name}.{key}" for name, keys in INCIDENTAL.items() for key in keys}
        is_unchanged = self.overrides.keys() <= incidental - {"data.source"}
        return is_unchanged and self.path.resolve().parent == SHIPPED_STUDIES.resolve()


def load_study(
    name_or_path: str,
    overrides: Sequence[str] = (),
    data: str | None = None,
    only: str | None = None,
) -> StudyFile:
    """`overrides` are `key=value` texts, `data` replaces `data.source`, and `only` names grids."""
    path = _find(name_or_path)
    try:
        study = _read(path)
    except SettingError as error:
        raise UserError(f"{path}: {error}") from error

    header, report, grids = study.header, study.report, study.grids
    pinned: dict[str, Any] = {}
    for key, text in assignments(*overrides):
        try:
            value = parse_value(text)
            if key in StudyHeader.model_fields:
                header = validate(StudyHeader, header.model_dump() | {key: value})
                if key == "seeds":
                    grids = [replace(grid, seeds=()) for grid in grids]
            elif key.startswith("report."):
                change = {key.removeprefix("report."): value}
                report = validate(ReportSettings, report.model_dump() | change, "report.")
            elif key == "seed":
                raise SettingError("unknown setting 'seed'; did you mean 'seeds'?")
            else:  # A folder may be named 2024.
                is_path = full_key(key) in PATH_KEYS and not isinstance(value, str | list)
                pinned |= dotted({key: text if is_path else value})
        except SettingError as error:
            raise UserError(f"--set {key}={text}: {error}") from error
    if data == "":
        raise UserError("--data is empty. Give a folder of images.")
    if data is not None:
        pinned["data.source"] = resolve_path(data, Path()) if Path(data).is_dir() else data
    names = tuple(name.strip() for name in only.split(",")) if only is not None else ()
    for name in names:
        if name not in study.grid_names:
            raise UserError(f"--only: {unknown('grid', name, study.grid_names)}")
    try:
        axes = _axes(pinned, Path())
        return replace(study, header=header, grids=grids, report=report, overrides=axes, only=names)
    except SettingError as error:
        raise UserError(f"--set: {error}") from error


def read_style(path: Path) -> dict[str, Any]:
    """The keys that a file's `[report]` table sets. The file may be a whole study."""
    if not isinstance(table := read_toml(path).get("report"), dict):
        raise UserError(f"{path} has no [report] table. Put that line above its keys.")
    try:
        return validate(ReportSettings, table, "report.").model_dump(exclude_unset=True)
    except SettingError as error:
        raise UserError(f"{path}: {error}") from error


def full_key(key: str) -> str:
    """Put its table before a key. That is the model's, unless the key names another."""
    full = key if key.partition(".")[0] in TABLES else f"model.{key}"
    if full in KEYS or full.startswith("model.reducer_args."):
        return full
    # A right name in the wrong table is nearer than any misspelling.
    elsewhere = [k for k in KEYS if k.rpartition(".")[2] == key.rpartition(".")[2]]
    if elsewhere:
        homes = " or ".join(map(repr, sorted(elsewhere, reverse=True)))
        raise SettingError(f"unknown setting {key!r}; did you mean {homes}?")
    candidates = [k if "." in key else k.removeprefix("model.") for k in KEYS]
    raise SettingError(unknown("setting", key, candidates).partition(" Known:")[0])


def dotted(table: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Flatten nested tables into one, with keys such as "train.lr". Unknown keys are refused."""
    flat: dict[str, Any] = {}
    for key, value in table.items():
        if isinstance(value, dict):
            entries = dotted(value, f"{prefix}{key}.")
        else:
            entries = {full_key(prefix + key): value}
        if twice := entries.keys() & flat.keys():
            raise SettingError(f"{min(twice)} is set twice")
        flat |= entries
    return flat


def _find(name_or_path: str) -> Path:
    shipped = {path.stem: path for path in SHIPPED_STUDIES.glob("*.toml")}
    shipped["backbones"] = shipped["contest"]  # its former name
    if name_or_path in shipped:
        return shipped[name_or_path]
    path = Path(resolve_path(name_or_path, Path()))
    if path.is_file():
        return path
    if path.suffix or "/" in name_or_path:
        raise UserError(f"there is no study file {path}")
    raise UserError(f"{unknown('study', name_or_path, shipped)}, or the path of a TOML file")


def _read(path: Path) -> StudyFile:
    file, folder = read_toml(path), path.parent
    if not file:
        raise SettingError("the file holds no settings")
    tables = {name: file.pop(name, {}) for name in (*TABLES, "report", "sweep")}
    for name, table in tables.items():
        if not isinstance(table, dict):
            raise SettingError(f"{name} must be a table, written [{name}]")
        if misplaced := table.keys() & StudyHeader.model_fields.keys():
            raise SettingError(f"{min(misplaced)} belongs above the first table, not in [{name}]")
    report, sweep = tables.pop("report"), tables.pop("sweep")
    grids, comparisons = _tables_named("grid", file), _tables_named("compare", file)
    for key in file:
        if key not in StudyHeader.model_fields:
            homes = [full for full in KEYS if full.partition(".")[2] == key]
            known = homes or [*StudyHeader.model_fields, *TABLES, *_OTHER_TABLES]
            raise SettingError(unknown("key", key, known))
    if "seeds" in sweep or any("seed" in grid for grid in (*grids, sweep)):
        raise SettingError("write seeds = [...] above the first table, or in a [[grid]]")

    base = {key: _resolved(key, value, folder) for key, value in dotted(tables).items()}
    for key, value in base.items():
        if isinstance(value, list) and not _takes_list(key):
            raise SettingError(f"{key} = {value} is a list. To sweep it, put it in a [[grid]].")
    study = StudyFile(
        name=path.stem,
        path=path,
        header=validate(StudyHeader, file),
        base=base,
        grids=[_grid(grid, folder) for grid in grids or [{}]],
        report=validate(ReportSettings, report, "report."),
        comparisons=[validate(CompareSettings, table, "compare.") for table in comparisons],
        sweep=_axes(dotted(sweep), folder),
    )
    for comparison in study.comparisons:
        for name in (*comparison.these, comparison.against):
            if name not in study.grid_names:
                raise SettingError(f"in [[compare]], {unknown('grid', name, study.grid_names)}")
    for name in study.report.ranking:
        if name not in study.grid_names:
            raise SettingError(f"in report.ranking, {unknown('grid', name, study.grid_names)}")
    return study


def _tables_named(name: str, file: dict[str, Any]) -> list[dict[str, Any]]:
    tables = file.pop(name, [])
    tables = [tables] if isinstance(tables, dict) else tables
    if not isinstance(tables, list) or not all(isinstance(table, dict) for table in tables):
        raise SettingError(f"each {name} must be a table, written [[{name}]]")
    return tables


def _grid(table: dict[str, Any], folder: Path) -> Grid:
    names = table.pop("name", [])
    names = names if isinstance(names, list) else [names]
    for name in names:
        if not isinstance(name, str) or not name.strip() or "," in name:
            raise SettingError(f"a grid's name must be text with no comma, not {name!r}")
    seeds = validate(StudyHeader, {"seeds": table.pop("seeds")}).seeds if "seeds" in table else ()
    return Grid(_axes(dotted(table), folder), tuple(name.strip() for name in names), tuple(seeds))


def _takes_list(key: str) -> bool:
    schema = KEYS.get(key, {"type": "array"})  # A reducer's own argument may be anything.
    return any(form.get("type") == "array" for form in schema.get("anyOf", [schema]))


def _axes(grid: Mapping[str, Any], folder: Path) -> Axes:
    """Each key's values. A list is an axis, except a flat one for a key that is itself a list."""
    axes = {}
    for key, value in grid.items():
        is_axis = isinstance(value, list)
        if is_axis and KEYS.get(key, {}).get("type") == "array":
            is_axis = any(isinstance(item, list) for item in value)
        if is_axis and not value:
            raise SettingError(f"{key} = [] leaves its grid with no points")
        axes[key] = [_resolved(key, item, folder) for item in (value if is_axis else [value])]
    return axes


def _resolved(key: str, value: Any, folder: Path) -> Any:
    """Make a path absolute, unless it is the name of a dataset or of a published model."""
    if key not in (*PATH_KEYS, *WEIGHTS_KEYS) or not isinstance(value, str) or not value:
        return value
    path = Path(resolve_path(value, folder))
    if key == "data.source":
        is_known = value in NAMED_SOURCES or is_factory(value)
        is_name = value in RESERVED_SOURCES or (is_known and not path.is_dir())
    elif key == "model.like":
        is_name = not path.is_dir()
    else:
        is_name = key in WEIGHTS_KEYS and is_hub_name(value) and not path.exists()
    return value if is_name else str(path)
