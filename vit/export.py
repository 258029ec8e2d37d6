"""A model as one ONNX file with its labels and preprocessing, checked in ONNX Runtime.

This needs the `export` extra, so `import vit` does not import it.
"""

import io
import json
import logging
import os
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
import torch
import torch.nn.functional as F
from google.protobuf.message import DecodeError
from onnxruntime.quantization import quantize_dynamic
from torch import Tensor
from tqdm import tqdm

from storage.atomic import atomic_path
from vit.cascades import Cascade
from vit.execution import PLAIN
from vit.model import VisionTransformer
from vit.outputs import OutputKind
from vit.preprocessing import Preprocessing, centre_offset
from vit.pretrained.labels import readable_labels
from vit.reducers.spelling import in_full
from vit.weights import has_untrained_reducers

PRODUCER = "vit-patchmerger"
INPUT, OUTPUT = "images", "outputs"
OPSET = 18
TRACED_BATCH = 2
CHECKED_BATCHES = (1, 5)  # Neither is the traced one, which a file may have kept by mistake.
RANDOM_IMAGES = 16
TOLERANCE = 1e-3  # of `relative_errors`. Rounding gives about 1e-6.
MOST_INT8_ERROR = 0.5  # of their median. Beyond it, the file is no longer the same model.
MOST_INT8_NOISE = 0.1  # of a layer's typical token. Most layers of ViT-Ti have 0.02.
MOST_BYTES = 2**31 - 2**24  # Protobuf's limit on one file, less some room for the graph

Forward = Callable[[Tensor], Tensor]


class CheckFailed(ValueError):
    """The file does not compute what the model does."""


@dataclass(frozen=True)
class Exported:
    """What the checks found. The first three fields describe the fp32 graph."""

    images: int  # the given ones and the random ones
    ties: int  # images that differ because a reducer's choice is a near tie
    largest_error: float  # among the other images
    int8_agreement: dict[int, float]  # for each batch size, as `agreement` defines it
    layers_in_fp32: list[str]  # those of the blocks that would lose too much in int8


def export_onnx(
    model: VisionTransformer,
    path: str | os.PathLike[str],
    images: Tensor | None = None,
    int8: bool = False,
    progress: Callable[[str], object] = lambda step: None,
) -> Exported:
    """Write `model` to `path`, if the file passes its checks. `images` are normalised.

    Only an earlier export is replaced. `progress` is told of each step as it starts.
    """
    path, preprocessing = Path(path), preprocessing_of(model)
    _refuse_unfit(model)
    if path.exists() and not _is_export(path):
        raise ValueError(f"{path} exists and is not an earlier export. Move it, or name another.")
    random = _random_images(model)
    given = random[:0] if images is None else images
    if given.shape[1:] != random.shape[1:] or given.dtype != random.dtype:
        raise ValueError(
            f"images must be float32 of shape (N, {str(tuple(random.shape[1:]))[1:-1]}), "
            f"not {given.dtype} of shape {tuple(given.shape)}"
        )
    if int8 and not len(given):
        raise ValueError("int8 changes the outputs, so it needs images to measure that on")

    with torch.no_grad(), atomic_path(path) as temporary:
        if not model(random).equal(model(random)):
            raise ValueError(
                "this model's outputs are random or not finite, so no file could be checked"
            )
        progress("Tracing the model")
        graph = _traced(model, random[:TRACED_BATCH])
        _save(graph, _metadata(model, preprocessing), temporary)
        progress("Checking the file in ONNX Runtime")
        checked = torch.cat([given, random])
        expected = outputs_of(model, checked, max(CHECKED_BATCHES))
        ties, error = _check(runtime(temporary), model, checked, expected)
        if not int8:
            return Exported(len(checked), ties, error, {}, [])

        progress("Quantising")
        in_fp32 = _quantise(graph, given, temporary)
        _save(onnx.load(temporary, "protobuf"), _metadata(model, preprocessing), temporary)
        progress("Measuring the int8 file")
        agreements = _check_int8(runtime(temporary), given, expected[: len(given)], model)
        return Exported(len(checked), ties, error, agreements, in_fp32)


def preprocessing_of(model: VisionTransformer) -> Preprocessing:
    """The model's own, with the fixed size that a file needs."""
    if model.preprocessing is None:
        raise ValueError("the file must say how to prepare images, so set model.preprocessing")
    return model.preprocessing.for_size(model.preprocessing.size or model.config.image_shape)


def runtime(file: Path | bytes, threads: int = 0) -> Forward:
    """An exported file as a function on tensors. With 0 threads, ONNX Runtime chooses."""
    session = _session(file, threads)
    return lambda images: torch.from_numpy(session.run(None, {INPUT: images.numpy()})[0])


def outputs_of(forward: Forward, images: Tensor, batch_size: int) -> Tensor:
    batches = tqdm(images.split(batch_size), unit=" batches", disable=None, leave=False)
    return torch.cat([forward(batch) for batch in batches])


def relative_errors(outputs: Tensor, expected: Tensor) -> Tensor:
    """(N,): each output's distance from the expected one, over the mean length of those."""
    errors: Tensor = (outputs - expected).norm(dim=1) / expected.norm(dim=1).mean().clamp_min(1e-12)
    return errors.nan_to_num(torch.inf)


def agreement(outputs: Tensor, expected: Tensor, kind: OutputKind) -> float:
    """The share of images with the same labels. Without labels, the mean cosine similarity of
    embeddings, or the mean absolute difference of a regression's values."""
    if kind == "single_label":
        each = outputs.argmax(dim=1) == expected.argmax(dim=1)
    elif kind == "multi_label":
        each = ((outputs > 0) == (expected > 0)).all(dim=1)
    elif kind == "embedding":
        each = F.cosine_similarity(outputs, expected)
    else:
        each = (outputs - expected).abs()
    return float(each.double().mean())


def _refuse_unfit(model: VisionTransformer) -> None:
    if isinstance(model, Cascade):
        raise ValueError(
            "a cascade's work depends on each image, so it cannot be exported. Load it with a "
            "budget, such as flops_share = 0.5, to get a model of one pass."
        )
    if any(reducer.varies_by_image for reducer in model.reducers_for(model.config.grid).values()):
        raise ValueError(
            f"the reducer {model.config.reducer} keeps a different number of tokens for each "
            "image, so it cannot be exported. Use one with fixed counts, such as adaptive."
        )
    if has_untrained_reducers(model):
        raise ValueError(
            f"the reducer {model.config.reducer} was never trained, so the file's outputs would "
            "be wrong. Fit it with vit.fit_reducers, or use one such as adaptive."
        )
    if sum(tensor.nbytes for tensor in model.state_dict().values()) > MOST_BYTES:
        raise ValueError("this model's weights are more than the 2 GB that one ONNX file can hold")
    is_plain = all(each.is_cpu and each.dtype == torch.float32 for each in model.parameters())
    if model.training or model.execution_path != PLAIN or not is_plain:
        raise ValueError(
            "export takes a model on the CPU, in fp32 and evaluation mode, and not accelerated. "
            "vit.load_pretrained(model) makes such a copy."
        )


def _is_export(path: Path) -> bool:
    if not path.is_file() or path.stat().st_size >= 2**31:
        return False
    try:
        return onnx.load_from_string(path.read_bytes()).producer_name == PRODUCER
    except DecodeError:
        return False


def _random_images(model: VisionTransformer) -> Tensor:
    """Smooth fields of colour with some grain, since in plain noise all patches are alike."""
    generator = torch.Generator().manual_seed(0)
    coarse = torch.randn(RANDOM_IMAGES, model.config.in_channels, 6, 6, generator=generator)
    smooth = F.interpolate(coarse, preprocessing_of(model).size, mode="bilinear")
    return smooth + 0.2 * torch.randn(smooth.shape, generator=generator)


def _traced(model: VisionTransformer, example: Tensor) -> onnx.ModelProto:
    """Export by tracing.

    torch's newer exporter runs each operator several times in Python, with a symbolic batch, and
    its optimiser takes minutes on a long graph. A trace takes seconds, but may fix, in silence,
    what should vary with the batch or the image. `_check` finds that.
    """
    content: Any = io.BytesIO()
    try:
        with warnings.catch_warnings(action="ignore"):
            torch.onnx.export(
                model,
                (example,),
                content,
                dynamo=False,
                opset_version=OPSET,
                input_names=[INPUT],
                output_names=[OUTPUT],
                dynamic_axes={INPUT: {0: "batch"}, OUTPUT: {0: "batch"}},
            )
    except RuntimeError as error:
        cause = str(error).partition("\n")[0]
        raise ValueError(f"torch cannot export this model: {cause}") from error
    return onnx.load_from_string(content.getvalue())


def _metadata(model: VisionTransformer, preprocessing: Preprocessing) -> dict[str, object]:
    has_labels = model.labels and model.output_kind != "embedding"
    return {
        "labels": readable_labels(model.labels or []) if has_labels else None,
        "output_kind": model.output_kind,
        "preprocessing": _in_pillows_terms(preprocessing),
        "settings": in_full(model.config.model_dump(mode="json")),
    }


def _in_pillows_terms(steps: Preprocessing) -> dict[str, object]:
    """The steps of `Preprocessing.view`, as docs/export.md follows them. Widths come first."""
    assert steps.size is not None
    height, width = (steps.window, steps.window) if steps.window else steps.size
    frame = steps.resized_side(width, steps.width_fraction), steps.resized_side(height)
    centre = width + steps.trim, height + steps.trim
    left, top = (centre_offset(frame[axis], centre[axis], steps.crop_rounding) for axis in (0, 1))
    return {
        "frame": frame,
        "keep_aspect": steps.resize == "crop",
        "filter": steps.interpolation.upper(),
        "centre": centre,
        "round_down": steps.crop_rounding == "down",
        "box": (left, top, left + width, top + height),
        "size": steps.size[::-1],
        "last_filter": "BILINEAR" if steps.interpolation == "bilinear" else "BICUBIC",
        "mode": "L" if len(steps.mean) == 1 else "RGB",
        "mean": steps.mean,
        "std": steps.std,
    }


def _save(graph: onnx.ModelProto, metadata: dict[str, object], path: Path) -> None:
    graph.producer_name, graph.producer_version = PRODUCER, ""
    onnx.helper.set_model_props(graph, {key: json.dumps(each) for key, each in metadata.items()})
    path.write_bytes(graph.SerializeToString())


def _session(file: Path | bytes, threads: int = 0) -> Any:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 4  # Errors are raised as well as logged.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # Torch needs cores.
    content = file.read_bytes() if isinstance(file, Path) else file
    return onnxruntime.InferenceSession(content, options, ["CPUExecutionProvider"])


def _check(file: Forward, model: Forward, images: Tensor, expected: Tensor) -> tuple[int, float]:
    """Return the number of near ties, and the largest error among the other images.

    Where two tokens are all but tied, rounding decides between them, and two right programs
    differ. An image may differ only if the model is that unsteady on it, and most must not.
    """
    if not expected.isfinite().all():
        raise ValueError("the model's own outputs are not finite on some of these images")
    worst = torch.zeros(len(images))
    for size in CHECKED_BATCHES:
        try:
            outputs = outputs_of(file, images, size)
        except Exception as error:  # ONNX Runtime's errors have no other common base.
            raise CheckFailed(f"the file does not run at batch {size}: {error}") from error
        if outputs.shape != expected.shape:
            raise CheckFailed(f"the file's outputs have the wrong shape at batch {size}")
        worst = worst.maximum(relative_errors(outputs, expected))

    differing = (worst > TOLERANCE).nonzero().flatten().tolist()
    length = expected.norm(dim=1).mean()
    if 2 * len(differing) > len(images) or not all(
        _is_unsteady(model, images[index], expected[index], worst[index] * length)
        for index in differing
    ):
        raise CheckFailed(
            f"the file differs from the model on {len(differing)} of {len(images)} images, by up "
            f"to {worst.max():.1e} of the outputs' length, and near ties do not explain it. A "
            "reducer must not turn a tensor's values or the batch size into Python numbers."
        )
    return len(differing), float(worst[worst <= TOLERANCE].max())


def _is_unsteady(model: Forward, image: Tensor, output: Tensor, distance: Tensor) -> bool:
    """Whether noise far below one grey level can move the model's output half as far."""
    generator = torch.Generator().manual_seed(0)
    for scale in torch.logspace(-6, -4, 16):
        nudged = image + scale * torch.randn(4, *image.shape, generator=generator)
        if ((model(nudged) - output).norm(dim=1) >= distance / 2).any():
            return True
    return False


def _quantise(graph: onnx.ModelProto, images: Tensor, path: Path) -> list[str]:
    """Write `graph` with the blocks' linear layers in int8, and name those that stay in fp32.

    The reducers stay too: their products are cheap, and decide between tokens.
    """
    weights = {tensor.name for tensor in graph.graph.initializer}
    layers = {
        node.name: node.input[0]
        for node in graph.graph.node
        if node.op_type == "MatMul"
        and node.input[1] in weights
        and node.name.startswith("/blocks.")
        and "/reducers." not in node.name
    }
    noise = _int8_noise(graph, list(layers.values()), images[:: max(1, len(images) // 8)])
    in_fp32 = [name for name, each in zip(layers, noise, strict=True) if each > MOST_INT8_NOISE]
    if len(in_fp32) == len(layers):
        raise ValueError("no layer of this model is fit for int8. Export it in fp32.")
    disabled = logging.root.manager.disable
    logging.disable(logging.WARNING)  # It advises a pass that ONNX Runtime makes as it loads.
    try:
        quantize_dynamic(
            graph,
            path,
            nodes_to_quantize=[name for name in layers if name not in in_fp32],
            op_types_to_quantize=["MatMul"],
            per_channel=True,
            reduce_range=True,  # Sums of full 8-bit products overflow on x86 without VNNI.
        )
    finally:
        logging.disable(disabled)
    return [".".join(name.split("/")[1:-1]) for name in in_fp32]


def _int8_noise(graph: onnx.ModelProto, names: list[str], images: Tensor) -> list[float]:
    """The error of rounding each of these tensors to 256 levels, over a typical token's size.

    A tensor has one scale, so a few huge values, as some MLPs have, leave no levels for the rest.
    """
    probe = onnx.ModelProto()
    probe.CopyFrom(graph)
    probe.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    session, noise = _session(probe.SerializeToString()), []
    for image in images.split(1):
        tensors = session.run(names, {INPUT: image.numpy()})
        errors = np.array([np.ptp(each) / 255 / 12**0.5 for each in tensors])
        sizes = np.array([np.median(np.square(each).mean(axis=-1)) ** 0.5 for each in tensors])
        noise.append(errors / sizes.clip(1e-12))
    return list(np.mean(noise, axis=0))


def _check_int8(
    file: Forward, images: Tensor, expected: Tensor, model: VisionTransformer
) -> dict[int, float]:
    agreements = {}
    for size in CHECKED_BATCHES:
        outputs = outputs_of(file, images, size)
        error = relative_errors(outputs, expected).median()
        if error > MOST_INT8_ERROR or not outputs.isfinite().all():
            raise CheckFailed(
                f"int8 ruins this model: at batch {size}, a typical output moves by {error:.0%} "
                "of its length. Export it in fp32."
            )
        agreements[size] = agreement(outputs, expected, model.output_kind)
    return agreements
