"""The settings of one run: a class for each table of a study file, and `RunSettings` for them all.

The docstring under each key is its line in docs/settings.md. A new key also needs an entry in
storage/defaults.py.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, PositiveInt, model_validator

from experiments.datasets import NAMED_SOURCES
from storage.defaults import RELEASED, completed
from vit.config import ModelSettings, ViTConfig, expand_size, make_config
from vit.descriptions import Filter, StatedDeviations, StatedMeans
from vit.distillation import DEFAULT_TEMPERATURE
from vit.fitting import DEFAULT_LR, DEFAULT_STEPS
from vit.images import BitDepth
from vit.limits import LARGEST_SIDE
from vit.preprocessing import Rounding
from vit.reducers.spelling import in_full, shortest
from vit.reducers.stages import REDUCER_KEYS
from vit.schedule_search import DEFAULT_TRIALS, FEWEST_IMAGES
from vit.trials import MOST_IMAGES
from vit.validation import validate

FASHION_ITEM_SIZE = 28
DEFAULT_HOLDOUT = 0.2
DEFAULT_MAX_PIXELS = 120_000_000
BUDGET_KEYS = ("gmacs", "flops_share")
SEARCH_KEYS = ("search", "search_trials", "search_images", "search_sizes", "cascade")
# These mean nothing without a reducer.
MERGING_KEYS = (*REDUCER_KEYS, *BUDGET_KEYS, "hold_budget", "afterwards", *SEARCH_KEYS)
WEIGHTS_FACTS = ("pretrained_size", "like", "mean", "std")  # what the weights' files may not say
WEIGHTS_KEYS = ("model.pretrained", "train.teacher", "model.like")  # a path, or a hub name
Fraction = Annotated[float, Field(ge=0, lt=1)]


def published_name(source: str) -> str:
    """Drop the folders of a local path, which are of no use to the readers of a record."""
    return Path(source).name if Path(source).is_absolute() else source


class Section(BaseModel):
    """One TOML table."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, strict=True, allow_inf_nan=False, use_attribute_docstrings=True
    )

    def with_defaults(self, *keys: str) -> Self:
        return self.model_copy(update={key: type(self).model_fields[key].default for key in keys})


class DataSettings(Section):
    """Which images a run sees, and how they are stored."""

    source: str = Field(
        default="fashion",
        min_length=1,
        description=f'A folder of images, "my_module:make", or one of {", ".join(NAMED_SOURCES)}.',
    )
    image_size: int = Field(default=64, ge=4, le=LARGEST_SIDE)
    """The side of the model's input, in pixels. To vary it on the same data, set stored_size."""
    stored_size: int | None = Field(default=None, ge=4, le=2 * LARGEST_SIDE)
    """The side that photographs are resized to before cropping. By default 8/7 of image_size,
    rounded up to a multiple of 8."""
    window_size: int | None = Field(default=None, ge=4)
    """The side of the window that is cut from the stored image and resized to image_size. By
    default image_size, so that nothing is resized."""
    resize: Literal["squash", "crop"] = "squash"
    """Squash a photograph to a square, or keep its central square."""
    interpolation: Filter = "bilinear"
    """Pillow's filter for the stored image. Later resizes are bilinear if it is, and otherwise
    bicubic."""
    crop_rounding: Rounding = "even"
    """How the central window's offset is rounded when the margin is odd: to even, as in timm, or
    down, as in transformers."""
    trim: int = Field(default=0, ge=0)
    """The central window is cut this many pixels larger, and then loses its last rows and columns.
    SigLIP with 14 px patches reads 378 of 384 pixels in this way."""
    bit_depth: BitDepth | None = None
    """The depth of the pictures in 16-bit files that do not state their own."""
    holdout: float | None = Field(
        default=None,
        gt=0,
        lt=1,
        description="Evaluate on this fraction of each training class, and leave the evaluation "
        f"split unread. Data with no such split holds out {DEFAULT_HOLDOUT}.",
    )
    holdout_seed: int = Field(default=0, ge=0)
    """Decides which images the hold-out and the limits take. A run's seed changes neither."""
    train_per_class: int | None = Field(default=None, ge=1)
    """Train on at most this many images of each class. A hold-out is taken from them. With no split
    on disk, evaluation draws from the images that they leave."""
    eval_per_class: int | None = Field(default=None, ge=1)
    """Evaluate on at most this many images of each class."""
    train_limit: int | None = Field(default=None, ge=1)
    """Train on a stratified subset of this many images. Only those files are read."""
    eval_limit: int | None = Field(default=None, ge=1)
    """Evaluate on a stratified subset of this many images."""
    skip_bad_images: bool = False
    """Leave out files that cannot be read, after the limits are drawn, and count them."""
    max_pixels: int = Field(default=DEFAULT_MAX_PIXELS, ge=1, le=178_000_000)
    """An image with more pixels than this is refused before it is decoded. Pillow opens nothing
    above the limit."""
    cache_dir: str | None = Field(default=None, min_length=1)
    """Where decoded images and downloads are kept. By default $PATCHMERGER_CACHE, or else
    patchmerger in the user's cache folder."""
    max_cache_gb: float = Field(default=16.0, ge=0)
    """If the decoded pixels would take more space than this, images are read from their own files
    instead."""

    @property
    def stored_side(self) -> int:
        """`stored_size`, or its default: 112 for 96, and the customary 256 for 224."""
        return self.stored_size or 8 * math.ceil(self.image_size / 7)

    @property
    def window_side(self) -> int:
        return self.window_size or self.image_size

    @property
    def centre_side(self) -> int:
        """The side of the square that is centred in the stored image. The window is its corner."""
        return self.window_side + self.trim

    @model_validator(mode="after")
    def _check_sizes(self) -> Self:
        if self.window_size and self.stored_side < self.window_size:
            raise ValueError(
                f"window_size = {self.window_size} is more than stored_size = {self.stored_side}"
            )
        if self.trim and self.stored_side < self.centre_side:
            raise ValueError(
                f"a window of {self.window_side} px with trim = {self.trim} does not fit in "
                f"stored_size = {self.stored_side}"
            )
        if self.stored_side < self.image_size:
            raise ValueError(
                f"stored_size = {self.stored_size} must be at least image_size = {self.image_size}"
            )
        if self.source == "fashion" and self.image_size < FASHION_ITEM_SIZE:
            raise ValueError(
                f"image_size = {self.image_size} must be at least {FASHION_ITEM_SIZE}, "
                "the size of a Fashion-MNIST item"
            )
        return self


class AugmentSettings(Section):
    """What is done to training images, in this order."""

    crop: Literal["shift", "resized", "none"] = "shift"
    """A window of image_size at a random place, a random resized crop, or the view that evaluation
    has."""
    min_area: float = Field(default=0.35, gt=0, le=1)
    """The least fraction of the image that a resized crop keeps."""
    flip: bool = True
    """Mirror half of the images, left to right."""
    randaugment_ops: int = Field(default=0, ge=0, le=8)
    """RandAugment operations for each image."""
    randaugment_magnitude: int = Field(default=10, ge=0, le=30)
    """The strength of those operations, on torchvision's scale."""
    mixup: float = Field(default=0.0, ge=0, le=100)
    """The alpha of mixup's Beta law. 0 turns it off."""


class ModelSection(ModelSettings, Section):
    pretrained: str | None = Field(default=None, min_length=1)
    """Start from these weights: a hub name, a folder or a file. They set the architecture, and the
    defaults of the data's sizes and filter."""
    pretrained_size: list[Annotated[int, Field(gt=0, le=LARGEST_SIDE)]] = Field(
        default=[], max_length=2
    )
    """The height and width that weights with no config.json were trained at."""
    like: str | None = Field(default=None, min_length=1)
    """For weights with no config.json, a model with the same architecture and preprocessing: a name
    in timm such as "vit_small_patch16_224", a hub name or a folder."""
    mean: StatedMeans | None = None
    """The mean that the pretrained weights expect to be taken from pixels in [0, 1]: one number, or
    one for each channel. By default, what their files say."""
    std: StatedDeviations | None = None
    """The standard deviation that goes with `mean`."""

    gmacs: float | None = Field(default=None, gt=0)
    """A budget for one image. It chooses the token counts that fill it, for "adaptive" unless
    another reducer is named."""
    flops_share: float | None = Field(default=None, gt=0, le=1)
    """A budget as a share of the unmerged model's cost, in place of `gmacs`."""
    afterwards: bool = False
    """Train the model unmerged, and add the reducer only then. All such variants share that
    training."""
    search: bool = False
    """Find the token counts and the image size that keep the outputs best within the budget, on
    training images. It needs trained weights: `pretrained` with no epochs, or `afterwards`. With
    `reducer = "none"`, it finds the largest image size within the budget."""
    search_trials: PositiveInt = DEFAULT_TRIALS
    """The most schedules that the search tries."""
    search_images: int = Field(default=256, ge=FEWEST_IMAGES, le=MOST_IMAGES)
    """The training images that a search or a cascade reads. In a search, a quarter of them only
    measure the result."""
    search_sizes: list[Annotated[int, Field(gt=0, le=LARGEST_SIDE)]] = Field(default=[])
    """The image sizes that it tries. By default, `data.image_size` and some lower ones."""
    cascade: bool = False
    """Make a cheap pass, and repeat the unsure images unmerged. The budget is then a mean cost, and
    the first pass and the threshold are chosen on training images. With `reducer = "none"`, the
    first pass is a lower resolution. It needs trained weights, as `search` does."""

    @property
    def has_budget(self) -> bool:
        return bool(self.gmacs or self.flops_share)

    def unmerged(self) -> Self:
        return self.with_defaults("reducer", *MERGING_KEYS)


class FitSettings(Section):
    """Fit a trained model's reducers without labels, before any further training."""

    images: int = Field(default=0, ge=0)
    """Training images to fit on; 0 for no fit. Their activations are held in memory."""
    steps: int = Field(default=DEFAULT_STEPS, ge=0)
    """Steps of distillation from the unmerged model."""
    batch_size: PositiveInt = 16
    """The number of images in each step."""
    lr: float = Field(default=DEFAULT_LR, gt=0)
    """Adam's first learning rate, which decays to zero."""


class TrainSettings(Section):
    epochs: int = Field(default=10, ge=0, le=1_000_000)
    """Passes over the training images, in whole batches. 0 scores the starting weights."""
    max_steps: PositiveInt | None = None
    """Shorten the run, with its learning-rate schedule, to at most this many steps."""
    batch_size: PositiveInt = 128
    """The number of images in each step, over all ranks and micro-batches."""
    optimizer: Literal["adamw", "muon"] = "adamw"
    """With "muon", Muon trains the blocks' matrices and AdamW trains the rest, at one learning
    rate."""
    lr: float = Field(default=1e-3, gt=0)
    """The peak learning rate."""
    new_lr_scale: float = Field(default=1.0, gt=0)
    """A factor on the rate of a head and of reducers that no checkpoint supplied."""
    layer_decay: float = Field(default=1.0, gt=0, le=1)
    """Each block learns at this share of the next one's rate."""
    weight_decay: float = Field(default=0.05, ge=0)
    """Decoupled weight decay, which is multiplied by the learning rate. Norms, biases, positions
    and the class token have none."""
    beta1: Fraction = 0.9
    """The decay of AdamW's first moment."""
    beta2: Fraction = 0.999
    """The decay of AdamW's second moment."""
    warmup: Fraction = 0.1
    """The share of the steps in which the learning rate rises to its peak."""
    warmup_steps: int | None = Field(default=None, ge=0)
    """The warm-up as a number of steps. It wins over a `warmup` in the same table."""
    schedule: Literal["cosine", "linear", "constant"] = "cosine"
    """How the learning rate falls to zero after the warm-up."""
    label_smoothing: Fraction = 0.1
    """The share of each label's weight that is spread over all the classes."""
    clip_norm: float = Field(default=1.0, ge=0)
    """Gradients are clipped to this norm. 0 turns that off."""
    frozen_blocks: int = Field(default=0, ge=0)
    """Freeze this many pretrained blocks, and the embeddings too."""
    precision: Literal["auto", "fp32", "bf16"] = "auto"
    """With "auto", a run uses bf16 where the hardware has it."""
    distill: float = Field(default=0.0, ge=0, le=1)
    """The share of the loss that is the divergence from a teacher's outputs."""
    temperature: float = Field(default=DEFAULT_TEMPERATURE, gt=0)
    """Softens both models' outputs before that divergence is measured."""
    teacher: str | None = Field(default=None, min_length=1)
    """Weights whose labels name the data's classes, such as a finished run's folder. By default
    model.pretrained, whole and unmerged."""

    def steps_per_epoch(self, images: int) -> int:
        """An epoch has whole batches only. A training set smaller than the batch is one batch."""
        return max(1, images // self.batch_size)

    def steps(self, images: int) -> int:
        steps = self.epochs * self.steps_per_epoch(images)
        return min(steps, self.max_steps or steps)

    def lr_at(self, step: int, steps: int) -> float:
        """The learning rate of a step, counted from 0. It is above zero in the first and last."""
        warmup = round(self.warmup * steps) if self.warmup_steps is None else self.warmup_steps
        if step < warmup:
            return self.lr * (step + 1) / warmup
        done = (step - warmup) / (steps - warmup)
        factors = {"constant": 1, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}
        return self.lr * factors[self.schedule]


class EvalSettings(Section):
    sizes: list[Annotated[int, Field(gt=0, le=LARGEST_SIDE)]] = []
    """Further image sizes at which to evaluate the trained model, with the same view. A model with
    a budget keeps its share of the FLOPs, and any other keeps its M."""
    predictions: bool = False
    """Record each image's predicted class, to measure agreement."""
    every_epochs: int = Field(default=1, ge=0)
    """Epochs between the evaluations of the training curve. With 0, only the last step is
    evaluated. It is not part of a run's id."""
    probe: Literal["head", "knn"] = "head"
    """Score the model's head, or its features by a weighted vote of the 20 nearest training images.
    With "knn" and no training, the model has no head."""


class RuntimeSettings(Section):
    """How a run is carried out. None of this is part of its id."""

    device: Literal["auto", "cpu", "cuda"] = "auto"
    """With "auto", a run takes a GPU if there is one."""
    threads: PositiveInt = Field(default=1, le=4096)
    """CPU threads for each run. The number affects rounding."""
    runs_per_gpu: PositiveInt = 1
    """Local runs that share a GPU. A small model leaves most of one idle."""
    micro_batch_size: PositiveInt | None = None
    """The number of images in each forward pass. Gradients accumulate until the batch is complete.
    Lower it if memory runs out."""
    loader_workers: int | None = Field(default=None, ge=0)
    """Processes that decode streamed images. By default, the run's spare cores."""
    auto_precision: Literal["fp32", "bf16"] | None = None
    """What train.precision = "auto" means, whatever the hardware. It keeps a study in one precision
    across machines."""
    compile: bool | None = None
    """Use torch.compile for each half of a block. By default, on a GPU only."""
    blocks: Literal["auto", "layers", "native"] = "auto"
    """Whether a CPU runs each block in C++."""
    deterministic: bool = True
    """On a GPU, refuse operators whose result varies between calls."""
    checkpoint_seconds: float | None = Field(default=None, ge=0)
    """The time between checkpoints. By default 15, or more if writing them would take over 2% of
    the run."""
    tensorboard: bool = False
    """Write TensorBoard events in each run's folder."""
    throughput: bool = True
    """Time each variant once a local study has trained."""
    throughput_batches: list[Annotated[int, Field(gt=0, le=65536)]] = []
    """The batch sizes to time, with a record for each. By default 128 on a GPU. On a CPU it is 64,
    or 8 if a variant costs over 1 GMAC."""


@dataclass(frozen=True)
class RunSettings:
    """The validated settings of one run. Plans, jobs, records and ids are all made from these."""

    data: DataSettings
    augment: AugmentSettings
    model: ModelSection
    fit: FitSettings
    train: TrainSettings
    eval: EvalSettings
    runtime: RuntimeSettings

    @classmethod
    def from_tables(cls, tables: Mapping[str, Mapping[str, Any]]) -> Self:
        tables = {**tables, "model": expand_size(tables.get("model", {}))}
        checked = {
            name: validate(TABLES[name], tables.get(name, {}), f"{name}.") for name in TABLES
        }
        return cls(**checked).with_model()

    @classmethod
    def from_record(cls, record: Mapping[str, Any]) -> Self:
        runtime = {"auto_precision": record.get("auto_precision")}
        return cls.from_tables(completed(record["settings"]) | {"runtime": runtime})

    def with_model(self, **changes: Any) -> Self:
        """Change the model's settings. Equal models get one spelling, and so one id."""
        model = shortest(self.model.model_dump() | changes)
        return replace(self, model=self.model.model_copy(update=model))

    @property
    def precision(self) -> Literal["auto", "fp32", "bf16"]:
        asked = self.train.precision
        return (self.runtime.auto_precision or asked) if asked == "auto" else asked

    def config(self, channels: int = 1, classes: int = 1) -> ViTConfig:
        """The model for some data. It has no head if its features are only probed."""
        return make_config(
            **self.model.model_dump(include=set(ModelSettings.model_fields)),
            image_size=self.data.image_size,
            in_channels=channels,
            num_classes=classes if self.eval.probe == "head" or self.train.epochs else 0,
        )

    def recorded(self) -> dict[str, dict[str, Any]]:
        """Every setting that decides the result, as a record states it."""
        tables = {
            name: getattr(self, name).model_dump(mode="json", exclude=INCIDENTAL.get(name))
            for name in RELEASED
        }
        tables["model"] = in_full(tables["model"])
        if ":" in self.model.reducer:  # Its source, and so each of its defaults, is in the id.
            tables["model"]["reducer_args"] = self.model.reducer_args
        for table, key in (name.split(".") for name in WEIGHTS_KEYS):
            tables[table][key] = tables[table][key] and published_name(tables[table][key])
        return tables


TABLES: dict[str, Any] = {field.name: field.type for field in fields(RunSettings)}
# These say where or how a run is carried out, and not what comes out. No id or record has them.
INCIDENTAL = {
    "data": {"source", "cache_dir", "max_cache_gb", "max_pixels"},
    "eval": {"every_epochs"},
    "runtime": set(RuntimeSettings.model_fields),
}
