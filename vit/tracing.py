"""Count the multiply-adds of any module, by tracing one call through fvcore, or by watching it."""

import warnings
from collections.abc import Callable, Mapping
from functools import cache
from math import prod
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

with warnings.catch_warnings():
    # On import, fvcore scripts some losses with a torch function that is deprecated.
    warnings.simplefilter("ignore")
    from fvcore.nn.jit_analysis import JitModelAnalysis
    from fvcore.nn.jit_handles import conv_flop_jit, get_shape

# From a traced node's inputs and outputs to its count, or to None if that is unknown.
Counter = Callable[[list[Any], list[Any]], int | None]


class UncountedOperatorError(ValueError):
    """The model uses an operator that may hold a matrix product, and whose cost is unknown."""


def trace_macs(module: nn.Module, *inputs: Tensor) -> int:
    """Multiply-adds of one call in evaluation mode. The module and the random state are kept.

    Any submodule may state the cost of operators that are unknown here, in an attribute
    `operator_macs` such as `{"aten::fft_rfft": 0}`: the multiply-adds of one call, or a `Counter`.
    """
    counters: dict[str, Counter | int] = dict(COUNTERS)
    for submodule in module.modules():
        counters |= getattr(submodule, "operator_macs", {})
    uncounted: set[str] = set()
    analysis = JitModelAnalysis(module, inputs).set_op_handle(**_handles(counters, uncounted))
    analysis.unsupported_ops_warnings(False).uncalled_modules_warnings(False)
    analysis.tracer_warnings("none")

    modes = {submodule: submodule.training for submodule in module.modules()}
    devices = [inputs[0].device] if inputs[0].is_cuda else []
    fused = torch.backends.mha.get_fastpath_enabled()
    try:
        module.eval()
        torch.backends.mha.set_fastpath_enabled(False)  # It makes a whole layer one operator.
        with torch.random.fork_rng(devices), torch.no_grad(), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            total = int(analysis.total())
    finally:
        torch.backends.mha.set_fastpath_enabled(fused)
        for submodule, training in modes.items():
            submodule.training = training

    uncounted |= {operator for operator in analysis.unsupported_ops() if not _is_free(operator)}
    if uncounted:
        names = sorted(uncounted)
        raise UncountedOperatorError(
            f"cannot count the multiply-adds of {', '.join(names)}. State them on the module that "
            f'uses the operator: operator_macs = {{"{names[0]}": MULTIPLY_ADDS_PER_CALL}}'
        )
    return total


class ProductCounter(TorchFunctionMode):
    """Adds up the multiply-adds of the plain matrix products that are called in its context.

    It takes a tenth of the time of `trace_macs`, but it overlooks every other operator.
    """

    macs = 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        output = func(*args, **kwargs or {})
        if (left := _LEFT_FACTORS.get(func.__name__.strip("_"))) is not None:
            self.macs += output.numel() * args[left].shape[-1]
        return output


def _handles(
    counters: Mapping[str, Counter | int], uncounted: set[str]
) -> dict[str, Callable[[list[Any], list[Any]], int]]:
    def handle(operator: str, counter: Counter | int) -> Callable[[list[Any], list[Any]], int]:
        def count(inputs: list[Any], outputs: list[Any]) -> int:
            macs = counter(inputs, outputs) if callable(counter) else counter
            if macs is None:
                uncounted.add(operator)
            return macs or 0

        return count

    return {operator: handle(operator, counter) for operator, counter in counters.items()}


def _product(left: int) -> Counter:
    """Each output element sums over the last axis of the input at position `left`."""
    return lambda inputs, outputs: prod(get_shape(outputs[0])) * get_shape(inputs[left])[-1]


def _attention(inputs: list[Any], outputs: list[Any]) -> int:
    queries, keys, values = (get_shape(value) for value in inputs[:3])
    return int(prod(queries[:-1]) * keys[-2] * (queries[-1] + values[-1]))


def _einsum(inputs: list[Any], outputs: list[Any]) -> int | None:
    terms = inputs[0].toIValue().replace(" ", "").split("->")[0].split(",")
    if len(terms) == 1:
        return 0
    if len(terms) > 2:
        return None  # The cost depends on the order of contraction.
    sizes: dict[str | int, int] = {}
    for term, operand in zip(terms, inputs[1].node().inputs(), strict=True):
        shape = get_shape(operand)
        before, _, after = term.partition("...")
        axes: list[str | int] = [*before, *range(len(before + after) - len(shape), 0), *after]
        for axis, size in zip(axes, shape, strict=True):
            sizes[axis] = max(size, sizes.get(axis, 1))
    return prod(sizes.values())


def _convolution(inputs: list[Any], outputs: list[Any]) -> int:
    return int(conv_flop_jit(inputs, outputs)["conv"])


def _padded_convolution(inputs: list[Any], outputs: list[Any]) -> int:
    return prod(get_shape(outputs[0])) * prod(get_shape(inputs[1])[1:])


def _bilinear(inputs: list[Any], outputs: list[Any]) -> int:
    """x₁ᵀ A first, and then its product with x₂."""
    _, left, right = get_shape(inputs[2])
    return int(prod(get_shape(outputs[0])) * (left + 1) * right)


def _paired(inputs: list[Any], outputs: list[Any]) -> int:
    """Broadcast against each other, two sets of vectors make a matrix product."""
    return int(prod(torch.broadcast_shapes(get_shape(inputs[0]), get_shape(inputs[1]))))


def _recurrent(inputs: list[Any], outputs: list[Any]) -> int | None:
    """Each step of each sequence goes through every matrix once."""
    if inputs[2].node().kind() != "prim::ListConstruct" or len(get_shape(inputs[0])) != 3:
        return None  # Packed sequences have lengths that depend on the data.
    shapes = [get_shape(weight) for weight in inputs[2].node().inputs()]
    return prod(get_shape(inputs[0])[:2]) * sum(prod(shape) for shape in shapes if len(shape) == 2)


_LEFT_FACTORS = {
    **dict.fromkeys(("linear", "matmul", "mm", "bmm", "mv", "dot"), 0),
    **dict.fromkeys(("addmm", "baddbmm", "addmv"), 1),
}
# fvcore has no rule for attention, and its rules ignore broadcasting in matmul and round einsum.
COUNTERS: dict[str, Counter] = {
    **{f"aten::{name}": _product(left) for name, left in _LEFT_FACTORS.items()},
    "aten::scaled_dot_product_attention": _attention,
    "aten::einsum": _einsum,
    "aten::_convolution": _convolution,
    "aten::_convolution_mode": _padded_convolution,
    "aten::bilinear": _bilinear,
    **{f"aten::{name}": _paired for name in ("cosine_similarity", "pairwise_distance")},
    **{f"aten::{name}": _recurrent for name in ("lstm", "gru", "rnn_tanh", "rnn_relu")},
}

_FREE = """
    layer_norm rms_norm batch_norm group_norm instance_norm softmax log_softmax logsumexp
    linalg_vector_norm linalg_norm norm sum mean prod var std var_mean std_mean median cumsum
    max min amax amin argmax argmin any all topk sort argsort kthvalue nonzero one_hot
    gather scatter scatter_add scatter_reduce index index_put index_add index_copy index_select
    take_along_dim embedding masked_fill masked_select where fill copy clone pad flip roll tril triu
    repeat repeat_interleave tile expand_as view_as reshape_as type_as unflatten
    rand rand_like randn randn_like randint randperm multinomial bernoulli exponential uniform
    arange linspace eye ones ones_like zeros zeros_like full full_like empty empty_like
    new_ones new_zeros new_full new_empty lift_fresh rsub floor_divide __and__ __or__ __not__
    gelu silu softplus leaky_relu hardswish prelu glu log_sigmoid
    avg_pool1d avg_pool2d adaptive_avg_pool1d adaptive_avg_pool2d max_pool1d max_pool2d
    adaptive_max_pool1d adaptive_max_pool2d grid_sampler im2col col2im pixel_unshuffle
    upsample_nearest1d upsample_nearest2d upsample_linear1d upsample_bilinear2d upsample_bicubic2d
    _upsample_bilinear2d_aa _upsample_bicubic2d_aa upsample_nearest3d upsample_trilinear3d
    _upsample_nearest_exact1d _upsample_nearest_exact2d _upsample_nearest_exact3d
    avg_pool3d adaptive_avg_pool3d max_pool3d adaptive_max_pool3d max_unpool2d max_unpool3d
    max_pool1d_with_indices max_pool2d_with_indices max_pool3d_with_indices
    fractional_max_pool2d fractional_max_pool3d pixel_shuffle channel_shuffle embedding_bag
    feature_dropout alpha_dropout feature_alpha_dropout rrelu _weight_norm
    unsafe_chunk unsafe_split searchsorted bucketize constant_pad_nd count_nonzero
"""


@cache
def _is_free(operator: str) -> bool:
    """Whether an operator is known to hold no matrix product."""
    namespace, _, name = operator.partition("::")
    if namespace != "aten":
        return False
    if {name, name.removesuffix("_")} & set(_FREE.split()):
        return True
    packet = getattr(torch.ops.aten, name, None)
    overloads = [getattr(packet, overload) for overload in packet.overloads()] if packet else []
    return any(torch.Tag.pointwise in op.tags or op.is_view for op in overloads)
