"""Check that a fast path computes what the plain modules do, which somebody may have edited."""

import copy
from dataclasses import replace

import torch
from torch import Tensor, nn

from vit.attention import Importance
from vit.config import ViTConfig, make_config
from vit.execution import ExecutionPath
from vit.fast.modules import install
from vit.model import VisionTransformer
from vit.reducers.base import Context, Reducer, Reduction

TOLERANCE = 1e-5  # Rounding stays under 1e-6, and even the tanh form of the GELU is over 5e-5.
# The settings that decide which code runs, as opposed to how much of it.
_STRUCTURE = {
    *("activation", "pool", "keep_class_token", "distillation_token", "embedding", "embed_norm"),
    *("qkv_bias", "qk_norm", "pre_norm", "final_norm", "drop_path"),
}


@torch.inference_mode(False)
@torch.enable_grad()
def computes_as_plain(path: ExecutionPath, config: ViTConfig) -> bool:
    """Compare a small model of `config`'s kind on both paths, in fp32 on the CPU."""
    trains_by_layers = path.blocks == "native" and path.precision == "bf16"
    if trains_by_layers and not computes_as_plain(replace(path, blocks="layers"), config):
        return False
    with torch.random.fork_rng(devices=[]), torch.device("cpu"), torch.autocast("cpu", None, False):
        torch.default_generator.manual_seed(0)
        plain = _small_model(config)
        fast = copy.deepcopy(plain)
        install(fast, replace(path, precision="fp32", compile=False))
        images = torch.randn(4, 3, 12, 12, dtype=torch.float32)
        expected = _results(plain, images)
        try:
            pairs = zip(_results(fast, images), expected, strict=True)
            return all((got - due).norm() <= TOLERANCE * due.norm() for got, due in pairs)
        except (AttributeError, RuntimeError, TypeError, ValueError):
            return False  # The edit has changed a shape or a signature that the fast path uses.


def _small_model(config: ViTConfig) -> VisionTransformer:
    # Heads that 16 divides take another build of the C++ block than other heads.
    head = 8 if (config.width // config.heads) % 16 or config.mlp_width % 16 else 16
    sizes = {"width": 2 * head, "heads": 2, "depth": 4, "patch_size": 4, "image_size": 12}
    sizes |= {"num_classes": 8, "layer_scale": int(config.layer_scale > 0)}
    model = VisionTransformer(make_config(**config.model_dump(include=_STRUCTURE), **sizes)).float()
    model.reducers = nn.ModuleDict({"1": _Probe(2 * head, True), "2": _Probe(2 * head, "all")})
    for name, parameter in model.named_parameters():
        # No gain is left at 1 and no bias at 0, and the activation sees its whole range.
        scale = 3.0 if name.endswith("fc1.bias") else 0.1
        parameter.data += scale * torch.randn_like(parameter)
    return model


def _results(model: VisionTransformer, images: Tensor) -> list[Tensor]:
    """The logits in inference and in training, and all the gradients."""
    torch.default_generator.manual_seed(0)
    with torch.no_grad():
        inferred = model.eval()(images)
    logits = model.train()(images)
    logits.square().sum().backward()
    gradients = [p.grad.flatten() for p in model.parameters() if p.grad is not None]
    return [inferred, logits.detach(), torch.cat(gradients)]


class _Probe(Reducer):
    """Its output depends smoothly on all that a block shows to a reducer."""

    before_mlp = needs_keys = True

    def __init__(self, dim: int, importance: Importance) -> None:
        super().__init__(dim, 9)
        self.needs_importance = importance

    def reduce(self, tokens: Tensor, context: Context) -> Reduction:
        assert context.keys is not None
        assert context.importance is not None
        mass = 0.1 + self.num_tokens * context.importance
        return Reduction(tokens * mass[..., None] + context.keys.transpose(1, 2).flatten(2), mass)
