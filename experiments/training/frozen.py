"""Work on a model whose blocks do not learn: the `[fit]` stage, and first blocks computed once.

On a CPU, runs are processes that leave activations for each other in a folder. A file's name is a
hash of the pixels, the weights, the code's behaviour and the arithmetic, so a run's result is the
same whether it reads the file or computes its content.
"""

import hashlib
from collections.abc import Callable
from pathlib import Path

import torch
from filelock import FileLock
from safetensors.torch import load_file, save
from torch import Tensor

import vit
from experiments.atomic import write_atomically
from experiments.machine import hardware_name
from experiments.planning.job import Job
from experiments.planning.probes import probes_of
from experiments.training.start import plain_batches
from experiments.training.world import reseed
from vit.fitting import FitTarget, fit_to_targets
from vit.sequence import TokenSequence
from vit.trunk import logits_from_trunk, trunk_depth, with_reducers


class SharedTrunk:
    """Computes the blocks before the first reducer once, for all variants that share them.

    It is valid only while the blocks do not learn.
    """

    def __init__(self, model: vit.VisionTransformer, job: Job, folder: Path) -> None:
        self.model, self.folder = model, folder
        self.unmerged = with_reducers(model, {})
        self.depth = trunk_depth(model.config)
        # A GPU computes the blocks sooner than the host could copy and hash their images.
        self.stops = job.shared_depths if model.pos_embed.is_cpu else ()
        self.room = job.settings.data.max_cache_gb * 1e9
        keys = {"heads", "norm_eps", "embedding", "patch_size", "depth", "num_classes"}
        keys |= {"activation", "pool", "final_norm", "antialias_positions"}
        backbone = model.config.model_dump(include=keys)
        machine = (
            hardware_name(model.pos_embed.device),
            torch.__version__,
            torch.get_num_threads(),
        )
        code = probes_of(model.config.model_dump(exclude={"reducer"}))
        self.context = repr((job.weights, backbone, code, model.execution_path, machine)).encode()

    def logits(self, images: Tensor) -> Tensor:
        if not self.stops or images.shape[-2:] != self.model.config.image_shape:
            logits: Tensor = self.model(images)
            return logits
        trunk = self._after(self.depth, images, self._name(images))
        return logits_from_trunk(self.model, trunk, self.depth)

    @torch.no_grad()
    def fit_target(self, images: Tensor) -> FitTarget:
        name = self._name(images) if self.stops else ""
        trunk = self._after(self.depth, images, name)
        last = max((self.depth, *self.stops))

        def compute() -> Tensor:
            sequence = trunk if last == self.depth else self._after(last, images, name)
            return self.unmerged.finish(sequence, last)

        return FitTarget(trunk, self._shared(f"{name}-logits", compute))

    def _name(self, images: Tensor) -> str:
        digest = hashlib.sha256(self.context + repr(images.shape).encode())
        digest.update(images.contiguous().numpy().data)
        return digest.hexdigest()[:24]

    def _after(self, depth: int, images: Tensor, name: str) -> TokenSequence:
        """The unmerged model's sequence after `depth` blocks. Each stop on the way is kept."""
        if not depth:
            return self.unmerged.embed(images)
        start = max((stop for stop in self.stops if stop < depth), default=0)

        def compute() -> Tensor:
            return self.unmerged.encode(self._after(start, images, name), start, depth).tokens

        tokens = self._shared(f"{name}-{depth}", compute) if depth in self.stops else compute()
        config = self.model.config
        return TokenSequence(
            tokens, config.class_tokens, config.grid, extra_tokens=config.extra_tokens
        )

    def _shared(self, name: str, compute: Callable[[], Tensor]) -> Tensor:
        if not self.stops:
            return compute()
        file = self.folder / f"{name}.safetensors"
        self.folder.mkdir(parents=True, exist_ok=True)
        # Locks are taken from the deepest block up, so two runs never wait for each other.
        with FileLock(file.with_suffix(".lock")):
            if file.exists():
                return load_file(file)["values"]
            values = compute()
            taken = sum(path.stat().st_size for path in self.folder.glob("*.safetensors"))
            if taken + values.nbytes <= self.room:
                write_atomically(file, save({"values": values.contiguous()}))
        return values


def fit(trunk: SharedTrunk, job: Job, device: torch.device, tick: Callable[[], None]) -> None:
    """Fit the model's reducers. Every rank uses the same images, but may round differently."""
    model, settings = trunk.model.eval(), job.settings
    targets = []
    for images in plain_batches(job, model, device, settings.fit.images, settings.fit.batch_size):
        targets.append(trunk.fit_target(images))
        tick()
    reseed(job.seed, device, "fit")
    fit_to_targets(model, targets, settings.fit.steps, settings.fit.lr, tick)
