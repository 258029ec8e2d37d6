"""`patchmerger export`: the file, the manual's lines that use it, and the checks that guard it."""

import json
import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import onnx
import pytest
import torch
from PIL import Image
from torch import nn
from torch.testing import assert_close

import vit
from experiments.cli import main
from tests.pretrained.helpers import LABELS, our_model, photo, pixels
from tests.vit.helpers import Fourier, own
from vit import export
from vit.cascades import as_cascade
from vit.reducers.registry import REDUCERS

MANUAL = Path(__file__).parents[2] / "docs" / "export.md"
(RECIPE,) = re.findall(r"```python\n(.*?)```", MANUAL.read_text(), re.DOTALL)
STEPS = vit.Preprocessing((0.4, 0.5, 0.6), (0.2, 0.3, 0.25), (32, 32), "crop", 0.875, "bicubic")
FIXED_COUNTS = [n for n, cls in REDUCERS.items() if n != "random" and not cls.varies_by_image]


class First(nn.Module):
    def __init__(self, dim, num_tokens):
        super().__init__()
        self.num_tokens = num_tokens

    def forward(self, tokens):
        return tokens[:, : self.num_tokens]


class FixesTheBatch(First):
    def forward(self, tokens):
        return tokens[:, : self.num_tokens].reshape(len(tokens), self.num_tokens, -1)


class DividesByTheBatch(First):
    """Right at the traced batch size only."""

    def forward(self, tokens):
        return tokens[:, : self.num_tokens] + tokens.shape[0] / len(tokens) * tokens[:, -1:]


class SkipsARareBranch(First):
    def forward(self, tokens):
        is_huge = (tokens.abs().amax(dim=(1, 2), keepdim=True) > 100).float()
        kept = tokens[:, : self.num_tokens]
        return kept - 2 * is_huge * kept if is_huge.any() else kept


def described(**settings):
    model = our_model(**{"depth": 2} | settings)
    model.labels, model.preprocessing = LABELS, STEPS
    return model


def metadata(file):
    return {entry.key: json.loads(entry.value) for entry in onnx.load(file).metadata_props}


def quantised_layers(file):
    return [node.name for node in onnx.load(file).graph.node if node.op_type == "MatMulInteger"]


@pytest.fixture
def command(tmp_path, monkeypatch):
    """Exports a model to model.onnx, in a folder that has some photos."""
    monkeypatch.chdir(tmp_path)
    Path("photos").mkdir()
    for seed in range(6):
        photo(seed).save(f"photos/{seed}.png")
    photo().save("cat.jpg")

    def run(model, *options):
        vit.save_pretrained(model, "saved")
        return main(["export", "saved", "model.onnx", *options])

    return run


def test_the_manuals_lines_give_the_models_label_without_torch(command, capsys):
    assert command(described(depth=4), "--flops-share", "0.7", "--check-on", "photos") == 0
    assert "on 6 of your images and 16 random images" in capsys.readouterr().out
    assert metadata("model.onnx")["settings"]["reducer"] == "adaptive"
    script = f"import sys; sys.modules['torch'] = sys.modules['onnx'] = None\n{RECIPE}"
    script += "print(outputs.tolist())"
    printed = subprocess.check_output([sys.executable, "-c", script], text=True).splitlines()
    model = vit.load_pretrained("saved", flops_share=0.7)
    expected = model(STEPS(Image.open("cat.jpg"))[None])
    assert printed[0] == LABELS[expected.argmax()]
    assert_close(torch.tensor(json.loads(printed[1])), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"resize": "squash", "interpolation": "bilinear", "crop_fraction": 1.0},
        {"crop_rounding": "down", "crop_fraction": 0.9},
        {"crop_fraction": 0.9, "trim": 3},
        {"crop_fraction": 1.15},
        {"size": (16, 32), "width_fraction": 0.7},
        {"window": 40, "interpolation": "lanczos"},
        {"mean": (0.4,), "std": (0.2,)},
    ],
    ids=str,
)
def test_the_manuals_lines_prepare_images_as_the_model_does(tmp_path, changes):
    steps = replace(STEPS, **changes)
    scope = {"steps": json.loads(json.dumps(export._in_pillows_terms(steps)))}
    exec(re.sub(r"(?m)^(session|metadata|labels|\(outputs|print).*", "", RECIPE), scope)
    # Torch and Pillow round a second resize differently.
    levels = 2.01 if steps.window else 0.001
    for width, height in [(53, 41), (41, 54), (90, 31), (20, 20), (47, 44)]:
        (image := photo(0, width, height)).save(tmp_path / "a.png")
        prepared = torch.from_numpy(scope["prepare"](tmp_path / "a.png"))
        assert_close(prepared, steps(image), atol=levels / 255 / min(steps.std), rtol=0)


@pytest.mark.parametrize("name", FIXED_COUNTS)
def test_every_reducer_with_fixed_counts_passes_the_check(tmp_path, name):
    model = described(reducer=name, merge_after=1, merge_tokens=12)
    export.export_onnx(model, tmp_path / "a.onnx")
    assert_close(
        export.runtime(tmp_path / "a.onnx")(pixels(7)), model(pixels(7)), atol=1e-4, rtol=0
    )


def test_a_model_with_no_classes_gives_its_features(command, capsys):
    model = vit.load_pretrained(described(), num_classes=0)
    assert command(model, "--int8", "--check-on", "photos") == 0
    assert re.search(
        r"cosine similarity of (0\.99|1\.0).*gives features", capsys.readouterr().out, re.S
    )
    assert metadata("model.onnx")["labels"] is None
    assert metadata("model.onnx")["output_kind"] == "embedding"
    outputs = export.runtime(Path("model.onnx"))(pixels())
    assert_close(outputs, model.features(pixels()), atol=0.15, rtol=0)


@pytest.mark.parametrize("reducer", [FixesTheBatch, DividesByTheBatch])
def test_a_file_that_fails_its_check_replaces_nothing(command, capsys, reducer):
    assert command(described()) == 0
    earlier = Path("model.onnx").read_bytes()
    assert command(described(**own(reducer))) == 1
    assert "model.onnx was not written" in capsys.readouterr().err
    assert Path("model.onnx").read_bytes() == earlier
    assert not list(Path().glob(".*"))


def test_one_wrong_image_among_many_is_not_taken_for_a_tie(tmp_path):
    model, images = described(**own(SkipsARareBranch)), pixels(20)
    assert export.export_onnx(model, tmp_path / "a.onnx", images).ties == 0
    images[7] *= 1000
    with pytest.raises(export.CheckFailed, match="on 1 of 36 images"):
        export.export_onnx(model, tmp_path / "a.onnx", images)


@pytest.mark.parametrize(("tied", "passes"), [(2, True), (6, False)])
def test_near_ties_are_allowed_in_a_minority_of_images(tied, passes):
    def model(images):
        return 2.0 + (images > 0)

    def file(images):
        return 2.0 + (images >= 0)

    images = torch.ones(10, 3)
    images[:tied, 0] = 0
    if passes:
        assert export._check(file, model, images, model(images)) == (tied, 0)
    else:
        with pytest.raises(export.CheckFailed, match="6 of 10"):
            export._check(file, model, images, model(images))


def test_int8_leaves_reducers_and_layers_with_outliers_alone(tmp_path):
    model = described(reducer="tokenlearner", merge_after=1, merge_tokens=4)
    with torch.no_grad():
        # One unit of the MLP is huge on a few tokens, and nothing reads it.
        inputs = []
        mlp = model.blocks[0].mlp
        with mlp.fc1.register_forward_hook(lambda _, given, __: inputs.append(given[0])):
            model(pixels(1))
        class_token = inputs[0][0, 0]
        mlp.fc1.weight[0], mlp.fc1.bias[0] = 1e3 * class_token, -600 * class_token.square().sum()
        mlp.fc2.weight[:, 0] = 0
    found = export.export_onnx(model, tmp_path / "a.onnx", pixels(40), int8=True)
    assert found.layers_in_fp32 == ["blocks.0.mlp.fc2"]
    layers = quantised_layers(tmp_path / "a.onnx")
    assert len(layers) == 7
    assert not any("reducers" in name for name in layers)
    assert metadata(tmp_path / "a.onnx")["labels"] == LABELS
    outputs = export.outputs_of(export.runtime(tmp_path / "a.onnx"), pixels(40), 1)
    same = outputs.argmax(dim=1) == model(pixels(40)).argmax(dim=1)
    assert found.int8_agreement[1] == same.double().mean() > 0.8


def test_a_model_that_int8_ruins_is_not_written(tmp_path):
    model = described(depth=1)
    model.output_kind = "regression"
    with torch.no_grad():  # Its values are now small differences between large numbers.
        images = pixels(1) + 1e-2 * pixels(8).flip(0)
        model.head.bias -= model(images).mean(dim=0)
    with pytest.raises(export.CheckFailed, match="int8 ruins"):
        export.export_onnx(model, tmp_path / "a.onnx", images, int8=True)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("kind", "value"),
    [("single_label", 1), ("multi_label", 0.5), ("regression", 0.5), ("embedding", 0.8)],
)
def test_agreement_suits_the_kind_of_output(kind, value):
    outputs, expected = torch.tensor([[[2.0, 1], [1, 3]], [[2, -1], [1, 3]]])
    assert export.agreement(outputs, expected, kind) == pytest.approx(value)


def test_only_an_earlier_export_is_replaced(command, capsys):
    assert command(described(depth=1)) == command(described(depth=1)) == 0
    assert "Replaced model.onnx" in capsys.readouterr().out
    theirs = onnx.load("model.onnx")
    theirs.producer_name = "pytorch"
    for content in (theirs.SerializeToString(), b"my notes", b""):
        Path("model.onnx").write_bytes(content)
        assert command(described(depth=1)) == 2
        assert "is not an earlier export" in capsys.readouterr().err
        assert Path("model.onnx").read_bytes() == content


def cascade():
    return as_cascade(described(reducer="adaptive", merge_after=1, merge_tokens=8), 1.0, 0.2)


@pytest.mark.parametrize(
    ("build", "options", "message"),
    [
        (cascade, "", "a cascade's work depends"),
        (
            lambda: described(reducer="ats", merge_after=1, merge_tokens=8),
            "",
            "different number of tokens",
        ),
        (lambda: described(**own(Fourier)), "", "torch cannot export.*fft"),
        (described, "--reducer random --set merge_after=1 --set merge_tokens=4", "are random"),
        (described, "--reducer patchmerger --set merge_after=1 --set merge_tokens=4", "never tra"),
        (described, "--int8", "--check-on"),
        (described, "--check-on saved/model.safetensors", "none of the images"),
    ],
)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_what_cannot_be_exported_is_refused(command, capsys, build, options, message):
    assert command(build(), *options.split()) == 2
    assert re.search(message, capsys.readouterr().err)
    assert not Path("model.onnx").exists()


def test_a_cascade_exports_as_one_pass_under_a_budget(command):
    assert command(cascade(), "--flops-share", "0.8") == 0


def test_a_missing_package_is_named_with_the_extra(command, capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    assert command(described()) == 2
    assert re.search(r"needs onnxruntime\..*\[export\]", capsys.readouterr().err)


def test_python_callers_are_told_what_export_takes(tmp_path):
    file, fast = tmp_path / "a.onnx", vit.accelerate(described(), "fp32", blocks="layers")
    with pytest.raises(ValueError, match=r"shape \(N, 3, 32, 32\)"):
        export.export_onnx(described(), file, pixels(height=16))
    for model in (fast, described().train(), described().double()):
        with pytest.raises(ValueError, match="makes such a copy"):
            export.export_onnx(model, file)
        assert export.export_onnx(vit.load_pretrained(model), file).largest_error < 1e-4
