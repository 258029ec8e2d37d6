"""What a sound record is, for the store and for reports alike. See docs/records.md."""

import base64
import codecs
import json
import math
import zlib
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    NonNegativeInt,
    PositiveInt,
    ValidationError,
    model_validator,
)

from analysis.errors import RecordError

FORMAT = 1
BUDGET_KEYS = ("gmacs", "flops_share")
# Limits on a record, far above real use.
MOST_FILE_MIB = 512
MOST_NESTING = 40  # its settings may nest as deeply as a study file's
MOST_IMAGES = 50_000_000
LARGEST_WHOLE_NUMBER = 2**63 - 1
Measure = Annotated[float, Field(ge=-1e100, le=1e100)]  # so that squares and sums stay finite
Stages = Annotated[list[PositiveInt], Field(min_length=1)]
NonNegative = Annotated[float, Field(ge=0, le=1e100)]
Percent = Annotated[float, Field(ge=0, le=100)]


class Fields(BaseModel):
    model_config = ConfigDict(strict=True, frozen=True, allow_inf_nan=False)


class OpenFields(Fields):
    """A table of which a few keys are required and the others are kept as they come."""

    model_config = ConfigDict(extra="allow")


class RecordedModel(OpenFields):
    patch_size: PositiveInt
    depth: PositiveInt
    reducer: str
    merge_after: PositiveInt | Stages | None = None
    merge_tokens: PositiveInt | Stages | None = None


class RecordedData(OpenFields):
    image_size: PositiveInt


class Settings(OpenFields):
    model: RecordedModel
    data: RecordedData


class Data(Fields):
    name: str
    fingerprint: str | None
    num_classes: int | None = None
    train_images: int | None = None
    eval_images: int | None = None
    eval_split: str | None = None
    skipped_images: int | None = None


class PlannedRun(Fields):
    run_id: str
    variant_id: str
    seed: int
    label: str = ""


class PlannedVariant(Fields):
    varied: list[str] = []
    """The settings that its grid sets, where they are not the study's own values."""
    budget: dict[str, float] = {}
    """The FLOPs that it was given, under one of BUDGET_KEYS."""
    baseline: str | None = None
    """The id of the unmerged variant that it is measured against."""


class ReportOptions(Fields):
    metric: str = "top1"
    margin: float | None = None
    tuned: list[str] = []
    labels: dict[str, str] = {}
    include: list[str] = []
    focus: list[str] = []
    ranking: list[str] = []
    width: Annotated[float, Field(ge=2, le=20)] = 3.4
    notes: bool = False
    figures: bool = True


class PlannedComparison(Fields):
    title: str
    these: list[str]
    against: str


class PlanRecord(Fields):
    study: str
    description: str = ""
    runs: list[PlannedRun]
    report: ReportOptions = ReportOptions()
    grids: dict[str, list[str]] = {}
    comparisons: list[PlannedComparison] = []
    variants: dict[str, PlannedVariant] = {}

    def grids_of(self, variant_id: str) -> list[str]:
        return [name for name, ids in self.grids.items() if variant_id in ids]


class Behaviour(Fields):
    probes: dict[str, list[float]]


class CostRecord(Fields):
    variant_id: str
    settings: Settings
    data: Data
    macs: PositiveInt
    params: NonNegativeInt
    tokens: PositiveInt
    token_counts: dict[str, PositiveInt] | None = None
    behaviour: Behaviour | None = None
    auto_precision: Literal["fp32", "bf16"] | None = None


class Curves(Fields):
    epoch: list[Measure] = []
    train_loss: list[Measure | None] = []
    top1: list[Percent | None] = []

    @model_validator(mode="after")
    def _check_lengths(self) -> Self:
        if not len(self.epoch) == len(self.train_loss) == len(self.top1):
            raise ValueError("the lists differ in length")
        return self


class Evaluation(Fields):
    size: PositiveInt
    macs: PositiveInt
    """The mean over the images, if the cost depends on the image."""
    macs_std: NonNegative | None = None
    """The standard deviation over the images. Only a cost that depends on the image has one."""
    padded_macs: NonNegative | None = None
    """The mean cost with the padding that makes a batch's sequences equally long."""
    second_pass_share: Annotated[float, Field(ge=0, le=1)] | None = None
    images: Annotated[int, Field(gt=0, le=MOST_IMAGES)]
    top1: Percent
    class_top1: Percent | None = None
    loss: Measure | None = None
    labels: str | None = None
    correct: str | None = None
    predictions: str | None = None

    def hits(self) -> NDArray[np.uint8] | None:
        """Return 1 for each image that was classified correctly, and 0 for the others."""
        if self.correct is None:
            return None
        packed = _inflate("correct", self.correct, (self.images + 7) // 8)
        return np.unpackbits(np.frombuffer(packed, np.uint8), count=self.images)

    def classes(self) -> NDArray[np.unsignedinteger] | None:
        """Return the class that was predicted for each image."""
        return self._per_image("predictions", self.predictions)

    def true_classes(self) -> NDArray[np.unsignedinteger] | None:
        return self._per_image("labels", self.labels)

    def _per_image(self, field: str, text: str | None) -> NDArray[np.unsignedinteger] | None:
        if text is None:
            return None
        raw = _inflate(field, text, 2 * self.images, 4 * self.images)
        return np.frombuffer(raw, f"<u{len(raw) // self.images}")

    @model_validator(mode="after")
    def _check_spread(self) -> Self:
        if self.macs_std is None and (self.padded_macs, self.second_pass_share) != (None, None):
            raise ValueError("a cost that depends on the image needs macs_std")
        return self

    @model_validator(mode="after")
    def _check_arrays(self) -> Self:
        hits, classes, labels = self.hits(), self.classes(), self.true_classes()
        if hits is None:
            return self
        # A score may be rounded, but not by a whole image.
        if abs(self.top1 / 100 * self.images - int(hits.sum())) > 0.99:
            raise ValueError(f"top1 is {self.top1:g}, and `correct` gives {100 * hits.mean():g}")
        if labels is None:
            return self
        if classes is not None and not np.array_equal(classes == labels, hits):
            raise ValueError("`correct` does not follow from `predictions` and `labels`")
        _, index, counts = np.unique(labels, return_inverse=True, return_counts=True)
        by_class = 100 * np.mean(np.bincount(index, hits) / counts)
        if self.class_top1 is not None and abs(self.class_top1 - by_class) > 0.01:
            raise ValueError(f"class_top1 is {self.class_top1:g}, and `correct` gives {by_class:g}")
        return self


class Found(Fields):
    image_size: PositiveInt
    merge_after: list[PositiveInt] = []
    merge_tokens: list[PositiveInt] = []


class Search(Fields):
    found: Found
    trials: PositiveInt
    images: PositiveInt


class RunRecord(CostRecord):
    study: str
    run_id: str
    seed: int
    status: Literal["done", "diverged"]
    steps: NonNegativeInt
    seconds: Measure
    curves: Curves
    evaluations: list[Evaluation]
    search: Search | None = None
    provenance: dict[str, Any] = {}

    @property
    def precision(self) -> str:
        """What the run computed in, which "auto" leaves to the hardware; empty if not recorded."""
        path = self.provenance.get("path")
        return str(path.get("precision") or "") if isinstance(path, dict) else ""

    @model_validator(mode="after")
    def _check_evaluated(self) -> Self:
        if self.status == "done" and not self.evaluations:
            raise ValueError("a finished run has no evaluation")
        if len({evaluation.size for evaluation in self.evaluations}) < len(self.evaluations):
            raise ValueError("two evaluations have one size")
        return self


class Setup(NamedTuple):
    """What two timings must share to be compared."""

    machine: str
    batch_size: int


class Throughput(Fields):
    variant_id: str
    data_fingerprint: str | None
    size: PositiveInt
    hardware: str
    threads: PositiveInt
    batch_size: PositiveInt
    path: dict[str, Any] = {}
    images_per_s: Annotated[float, Field(gt=1e-100, le=1e100)]
    unmerged_images_per_s: Annotated[float, Field(gt=1e-100, le=1e100)] | None = None
    peak_memory_mib: Measure | None = None

    @property
    def machine(self) -> str:
        threads = f"{self.threads} thread{'s' * (self.threads != 1)}"
        parts = [self.hardware, threads, self.path.get("precision")]
        return ", ".join(str(part) for part in parts if part)

    @property
    def setup(self) -> Setup:
        return Setup(self.machine, self.batch_size)


KINDS: dict[str, type[Fields]] = {
    "plan": PlanRecord,
    "cost": CostRecord,
    "run": RunRecord,
    "throughput": Throughput,
}


def record_lines(file: Path) -> list[bytes]:
    """Read a file's lines. Raises RecordError, having read no further, if it is over the limit."""
    with file.open("rb") as stream:
        content = stream.read((MOST_FILE_MIB << 20) + 1)
    if len(content) > MOST_FILE_MIB << 20:
        raise RecordError(f"{file} is larger than the limit of {MOST_FILE_MIB} MiB for records")
    return content.removeprefix(codecs.BOM_UTF8).splitlines()


def parse_record(line: bytes, file: object) -> tuple[dict[str, Any], Fields | None]:
    """Return a line's fields, and the checked record or None if its kind is unknown.

    Raises ValueError with the cause if it is damaged, and RecordError if its format is newer.
    """
    try:
        text = line.decode("utf-8-sig")
        fields = json.loads(text, parse_constant=_finite, parse_float=_finite, parse_int=_whole)
        kind = _kind(fields, file)
        if _nests_deeper(fields, MOST_NESTING):
            raise RecursionError
        return fields, KINDS[kind].model_validate(fields) if kind in KINDS else None
    except ValueError as error:
        raise ValueError(_cause(error)) from error
    except RecursionError:
        raise ValueError(f"nests more than {MOST_NESTING} deep") from None


def _kind(fields: Any, file: object) -> str:
    if not isinstance(fields, dict):
        raise ValueError("not a JSON object")
    version, kind = fields.get("format"), fields.get("kind")
    if type(version) is not int or version < 1:
        raise ValueError("format: missing, or not a positive integer")
    if version > FORMAT:
        raise RecordError(
            f"{file} is in record format {version}, and this version of vit-patchmerger "
            f"reads format {FORMAT}. Upgrade it."
        )
    if not isinstance(kind, str):
        raise ValueError("kind: missing, or not a string")
    return kind


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"holds {text[:30]}, which is not a finite number")
    return number


def _whole(text: str) -> int:
    if len(text) > 20 or abs(number := int(text)) > LARGEST_WHOLE_NUMBER:
        raise ValueError(f"holds a number of {len(text.lstrip('-')):,} digits, beyond 2^63 - 1")
    return number


def _nests_deeper(value: Any, depth: int) -> bool:
    if not isinstance(value, dict | list):
        return False
    inner = value.values() if isinstance(value, dict) else value
    return not depth or any(_nests_deeper(item, depth - 1) for item in inner)


def _cause(error: ValueError) -> str:
    if isinstance(error, ValidationError):
        first = error.errors()[0]
        where = ".".join(map(str, first["loc"])) or "record"
        return f"{where}: {first['msg'].removeprefix('Value error, ')}"
    if isinstance(error, UnicodeDecodeError):
        return "not UTF-8 text"
    return "not valid JSON" if isinstance(error, json.JSONDecodeError) else str(error)


def _inflate(field: str, text: str, *lengths: int) -> bytes:
    """Decompress an array, which must have one of `lengths` bytes."""
    too_long = 2 * max(lengths)
    try:
        # It is read no further than is needed to see that it is too long.
        raw = zlib.decompressobj().decompress(base64.b64decode(text, validate=True), too_long + 1)
    except (ValueError, zlib.error):
        raise ValueError(f"{field} is not zlib data in base64") from None
    if len(raw) not in lengths:
        held = f"over {too_long}" if len(raw) > too_long else len(raw)
        raise ValueError(f"{field} holds {held} bytes, not {' or '.join(map(str, lengths))}")
    return raw
