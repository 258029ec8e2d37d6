"""`accelerate`, the one way onto a fast path: choose the path, check it, and install it."""

import warnings
from dataclasses import replace
from typing import Literal, get_args

import torch

from vit.config import ViTConfig
from vit.execution import AttentionKernel, Blocks, ExecutionPath, Precision, Products
from vit.fast import compiled, hardware
from vit.fast.check import computes_as_plain
from vit.fast.modules import install
from vit.fast.native import library
from vit.fast.native.block import BlockSpec
from vit.model import VisionTransformer
from vit.validation import SettingError, check_choice

Auto = Literal["auto"]

# Above this, the attention matrices that the explicit form keeps outweigh all other activations.
MAX_EXPLICIT_TOKENS = 1025
# Above this, a block's weights are too far out of the cache for products that do not pack them.
MAX_NATIVE_WIDTH = 192
# In bf16 the C++ block serves inference alone, and beats oneDNN up to this width at least.
MAX_NATIVE_BF16_WIDTH = 768


def accelerate(
    model: VisionTransformer,
    precision: Precision | Auto = "auto",
    compile: bool | None = None,
    *,
    products: Products | Auto = "auto",
    attention: AttentionKernel | Auto = "auto",
    blocks: Blocks | Auto = "auto",
    skip_unused: bool = True,
) -> VisionTransformer:
    """Put `model`, in place, on the fastest path for the device that its parameters are on.

    Weights and logits stay fp32. The choice follows from the hardware and the model's shape, and
    is kept in `model.execution_path`; each argument forces one part of it. Call this again after
    moving the model to another device. Where `torch.compile` does not work, it warns once and
    goes without. If the model's source has been edited so that the fast kernels no longer compute
    the same, it warns and uses torch's own.

    Hooks fire as on a plain model, and a hooked layer is called as it is. With `skip_unused` and a
    class token, that token alone leaves the last block.

    It changes the whole process in one way: on a CPU, glibc keeps freed memory for reuse, and on
    CUDA, TF32 is allowed unless `precision="fp32"`.
    """
    if not isinstance(model, VisionTransformer):
        raise TypeError(f"accelerate takes a VisionTransformer, not {type(model).__name__}")
    weight = next(model.parameters())
    if weight.dtype != torch.float32:
        raise SettingError(f"accelerate needs fp32 weights, not {weight.dtype}; call model.float()")
    path = choose_path(
        weight.device, model.config, precision, compile, products, attention, skip_unused, blocks
    )
    if not computes_as_plain(path, model.config):
        warnings.warn(
            "the model's modules no longer compute what those in vit/fast do, so accelerate keeps "
            "torch's own kernels, which may be slower. To use the fast ones, make the same edit "
            "there.",
            stacklevel=2,
        )
        path = ExecutionPath(path.precision, compile=path.compile, tf32=path.tf32)
    if weight.is_cpu:
        hardware.keep_freed_memory()
    if weight.is_cuda:
        torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = path.tf32
    install(model, path)
    return model


def choose_path(
    device: torch.device,
    config: ViTConfig,
    precision: Precision | Auto = "auto",
    compile: bool | None = None,
    products: Products | Auto = "auto",
    attention: AttentionKernel | Auto = "auto",
    skip_unused: bool = True,
    blocks: Blocks | Auto = "auto",
) -> ExecutionPath:
    check_choice("blocks", blocks, ("auto", *get_args(Blocks)))
    if blocks == "native" and precision == "auto":
        precision = "fp32"
    path = _by_layers(device, config, precision, compile, products, attention, skip_unused)
    if blocks == "native":
        return _native(path, config, device)
    if path.compile and not compiled.can_compile(device):
        path = _by_layers(device, config, precision, False, products, attention, skip_unused)
    if blocks == products == attention == "auto" and _native_is_faster(path.precision, config):
        return _native_if_possible(path, config, device)
    return path


def _by_layers(
    device: torch.device,
    config: ViTConfig,
    precision: Precision | Auto,
    compile: bool | None,
    products: Products | Auto,
    attention: AttentionKernel | Auto,
    skip_unused: bool,
) -> ExecutionPath:
    check_choice("precision", precision, ("auto", *get_args(Precision)))
    check_choice("products", products, ("auto", *get_args(Products)))
    check_choice("attention", attention, ("auto", *get_args(AttentionKernel)))
    check_choice("compile", compile, (None, True, False))
    on_cuda, has_bf16 = device.type == "cuda", hardware.has_native_bf16(device)

    tf32 = on_cuda and has_bf16 and precision != "fp32"
    if precision == "auto":
        precision = "bf16" if has_bf16 else "fp32"
    if compile is None:
        compile = on_cuda
    ours_win = device.type == "cpu" and not _torch_is_fastest(precision, config)
    if products == "auto":
        products = "onednn" if ours_win and hardware.has_onednn(device) and not compile else "torch"
    if attention == "auto":
        attention = "explicit" if ours_win and _is_short(config) else "fused"
    if products == "onednn":
        _check_onednn(device, compile)
    return ExecutionPath(precision, products, attention, skip_unused, compile, tf32)


def _torch_is_fastest(precision: Precision, config: ViTConfig) -> bool:
    """torch's fp32 kernels call MKL, which wins on Intel's CPUs, and on wide models with AVX2."""
    is_wide_on_avx2 = config.width > MAX_NATIVE_WIDTH and hardware.has_avx2_alone()
    return precision == "fp32" and (hardware.is_intel_cpu() or is_wide_on_avx2)


def _is_short(config: ViTConfig) -> bool:
    return config.prefix_tokens + config.num_patches <= MAX_EXPLICIT_TOKENS


def _native_is_faster(precision: Precision, config: ViTConfig) -> bool:
    if precision == "bf16" and hardware.is_intel_cpu():  # oneDNN may have AMX there.
        return False
    most = MAX_NATIVE_BF16_WIDTH if precision == "bf16" else MAX_NATIVE_WIDTH
    return config.width <= most and _is_short(config)


def _native_if_possible(
    path: ExecutionPath, config: ViTConfig, device: torch.device
) -> ExecutionPath:
    try:
        return _native(path, config, device)
    except SettingError as error:
        if isinstance(error.__cause__, library.BuildError):
            warnings.warn(f"{error}. Going on layer by layer, which is slower.", stacklevel=4)
        return path


def _native(path: ExecutionPath, config: ViTConfig, device: torch.device) -> ExecutionPath:
    spec = BlockSpec(config.width, config.heads, config.mlp_width, bf16=path.precision == "bf16")
    if device.type != "cpu" or path.compile:
        raise SettingError('blocks = "native" runs on a CPU, and cannot be compiled')
    if config.qk_norm or config.activation != "gelu":
        raise SettingError('blocks = "native" needs activation = "gelu" and qk_norm = false')
    if not spec.fits_vectors:
        raise SettingError(
            f'blocks = "native" in {path.precision} needs heads and an MLP whose sizes '
            f"{library.multiple_for(spec.bf16)} divides"
        )
    try:
        spec.routines()
    except library.Unavailable as error:
        raise SettingError(f'blocks = "native" {error}') from error
    return replace(path, blocks="native")


def _check_onednn(device: torch.device, compile: bool) -> None:
    if not hardware.has_onednn(device):
        raise SettingError('products = "onednn" needs a model on an x86 CPU, and torch with oneDNN')
    if compile:
        raise SettingError('products = "onednn" cannot be compiled; use "torch"')
