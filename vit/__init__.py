"""Vision Transformers with plug-in token reducers, and their cost."""

from vit.cascades import cascade
from vit.config import ViTConfig
from vit.cost import count_macs
from vit.distillation import distill
from vit.embedding import ConvPatchEmbedding, LinearPatchEmbedding
from vit.execution import ExecutionPath
from vit.fast.accelerate import accelerate
from vit.fitting import fit_reducers
from vit.hosts import UnsupportedHost, add_reducer, remove_reducer
from vit.model import VisionTransformer, create_model
from vit.patches import patchify, unpatchify
from vit.preprocessing import Preprocessing
from vit.pretrained import load_pretrained
from vit.reducers.base import Context, Reducer, Reduction
from vit.reducers.patchmerger import PatchMerger
from vit.schedule_search import search
from vit.tracing import UncountedOperatorError
from vit.trials import measure_macs
from vit.weights import save_pretrained

__all__ = [
    "Context",
    "ConvPatchEmbedding",
    "ExecutionPath",
    "LinearPatchEmbedding",
    "PatchMerger",
    "Preprocessing",
    "Reducer",
    "Reduction",
    "UncountedOperatorError",
    "UnsupportedHost",
    "ViTConfig",
    "VisionTransformer",
    "accelerate",
    "add_reducer",
    "cascade",
    "count_macs",
    "create_model",
    "distill",
    "fit_reducers",
    "load_pretrained",
    "measure_macs",
    "patchify",
    "remove_reducer",
    "save_pretrained",
    "search",
    "unpatchify",
]
