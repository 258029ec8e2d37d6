"""`patchmerger export`."""

import sys
from argparse import Namespace
from importlib.util import find_spec

import torch
from tqdm import tqdm

from analysis.text import count
from experiments.cli.inputs import image_files, model_settings, open_model, readable_images
from experiments.cli.search import evenly
from experiments.errors import OK, UNSOUND, UserError
from experiments.settings.tables import BUDGET_KEYS
from vit.outputs import OutputKind

_PACKAGES = ("onnx", "onnxruntime")
_AGREEMENT: dict[OutputKind, str] = {
    "single_label": "the same top label for {:.1%}",
    "multi_label": "the same labels for {:.1%}",
    "embedding": "a mean cosine similarity of {:.4f}",
    "regression": "a mean absolute difference of {:.3g}",
}


def export_command(arguments: Namespace) -> int:
    if missing := [name for name in _PACKAGES if find_spec(name) is None]:
        raise UserError(
            f"export needs {', '.join(missing)}. Install the extra `export`: in the repository, "
            "run pip install -e '.[export]'"
        )
    from vit import export

    out = arguments.out
    if out.suffix.lower() != ".onnx":
        raise UserError(f"{out} must end in .onnx")
    if arguments.int8 and not arguments.check_on:
        raise UserError("--int8 changes the outputs. Give images to measure that: --check-on DIR")
    files = evenly(image_files(arguments.check_on), arguments.count)
    options = {key: getattr(arguments, key) for key in (*BUDGET_KEYS, "reducer")}
    stated = {key: value for key, value in options.items() if value is not None}
    model, _, _ = open_model(arguments, model_settings(arguments.set) | stated)

    listed = tqdm(files, desc="Reading images", disable=None, leave=False)
    images = [pixels for _, pixels in readable_images(listed, export.preprocessing_of(model))]
    if files and not images:
        raise UserError("none of the images could be read")
    verb = "Replaced" if out.exists() else "Wrote"
    try:
        found = export.export_onnx(
            model,
            out,
            torch.stack(images) if images else None,
            arguments.int8,
            progress=lambda step: print(f"{step}...", file=sys.stderr, flush=True),
        )
    except export.CheckFailed as error:
        print(f"patchmerger: error: {error}\n{out} was not written.", file=sys.stderr)
        return UNSOUND
    except ValueError as error:
        raise UserError(str(error)) from error

    yours = f"{len(images):,} of your images and " * bool(images)
    print(
        f"In fp32, at batches of {' and '.join(map(str, export.CHECKED_BATCHES))}, on {yours}"
        f"{export.RANDOM_IMAGES} random images, the file matches the model to a relative error "
        f"of {found.largest_error:.0e}."
    )
    if found.ties:
        print(f"That leaves out {count(found.ties, 'image')} where rounding decides a near tie.")
    for size, value in found.int8_agreement.items():
        measure = _AGREEMENT[model.output_kind].format(value)
        print(f"In int8, at batch {size}, your images get {measure}.")
    if found.layers_in_fp32:
        print(f"Left in fp32, for inputs with outliers: {', '.join(found.layers_in_fp32)}.")
    features = " It gives features, not classes." * (model.output_kind == "embedding")
    print(f"{verb} {out} ({out.stat().st_size / 1e6:.1f} MB).{features}")
    return OK
