"""What a hook sees, and what becomes of a user's subclass, on plain and accelerated models."""

import copy
import pickle
from functools import partial

import pytest
import torch
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import (
    CheckpointImpl,
    checkpoint_wrapper,
)
from torch.testing import assert_close

import vit
from tests.vit import helpers
from tests.vit.helpers import MERGED, images_for, own, tiny_model
from vit.attention import Attention
from vit.block import Block

PATHS = {
    "plain": None,
    "layers": {"precision": "fp32", "blocks": "layers"},
    "bf16": {"precision": "bf16"},
    "native": {"blocks": "native"},
}
AFTER_BLOCK = [
    *(MERGED | {"reducer": name} for name in ("patchmerger", "avgpool", "random")),
    own(helpers.FirstTokens),
    own(helpers.Spy, keys=True),
]
BEFORE_MLP = [MERGED | {"reducer": name} for name in ("topk", "tome", "adaptive")]


@pytest.fixture(params=PATHS)
def on_path(request):
    arguments = PATHS[request.param]
    if request.param == "native" and not helpers.CAN_BUILD:
        pytest.skip("needs AVX2 and g++")
    return lambda model: vit.accelerate(model, **arguments) if arguments else model


def tolerance_of(model):
    return {"fp32": 1e-5, "bf16": 1e-2}[model.execution_path.precision]


def assert_same_logits(model, reference):
    images = images_for(model)
    assert_close(model(images), reference(images), rtol=0, atol=tolerance_of(model))


def watch(model):
    """Each block and reducer as it finishes, with the number of tokens that entered and left."""
    calls = []
    for name, module in model.named_modules():
        if isinstance(module, Block | vit.Reducer):

            def hook(module, inputs, output, name=name):
                tokens = output.tokens if isinstance(module, vit.Reducer) else output
                calls.append((name, inputs[0].shape[1], tokens.shape[1]))

            module.register_forward_hook(hook)
    return calls


@pytest.mark.parametrize("settings", AFTER_BLOCK + BEFORE_MLP, ids=lambda each: each["reducer"])
def test_hooks_fire_once_on_every_block_and_reducer_and_change_no_bit(on_path, settings):
    model = on_path(tiny_model(**settings, pool="mean"))
    images = images_for(model)
    torch.manual_seed(0)
    unwatched = model(images)
    calls = watch(model)
    torch.manual_seed(0)
    assert torch.equal(model(images), unwatched)

    merging = [("blocks.0", 16, 16), ("reducers.1", 16, 4)]
    if settings in BEFORE_MLP:
        merging = [("reducers.1", 16, 4), ("blocks.0", 16, 4)]
    assert calls == [*merging, ("blocks.1", 4, 4), ("blocks.2", 4, 4)]


def test_an_accelerated_last_block_gives_its_hook_the_class_token_alone():
    model = tiny_model()
    calls, last = watch(model), []
    for arguments in (None, {}, {"skip_unused": False}):
        (model if arguments is None else vit.accelerate(model, **arguments))(images_for(model))
        last.append(calls[-1])
    assert last == [("blocks.2", 17, 17), ("blocks.2", 17, 1), ("blocks.2", 17, 17)]


@pytest.mark.parametrize("reducer", ["avgpool", "tome"])
@pytest.mark.parametrize("hooked", ["blocks.0", "reducers.1"])
def test_what_a_hook_returns_goes_on(on_path, reducer, hooked):
    def erase(module, inputs, output):
        is_reduction = isinstance(output, vit.Reduction)
        return vit.Reduction(0 * output.tokens) if is_reduction else 0 * output

    model = on_path(tiny_model(**MERGED | {"reducer": reducer}, pool="mean"))
    model.get_submodule(hooked).register_forward_hook(erase)
    logits = model(images_for(model))  # No trace of the images is left.
    assert_close(logits, logits[:1].expand_as(logits), rtol=0, atol=tolerance_of(model))


class Doubling(Block):
    def feed_forward(self, tokens):
        return 2 * super().feed_forward(tokens)


class Wrapping(Block):
    def forward(self, *arguments, **keywords):
        return -super().forward(*arguments, **keywords)


class Damped(Attention):
    def forward(self, tokens, *rest):
        return super().forward(0.5 * tokens, *rest)


@pytest.mark.parametrize("reducer", ["patchmerger", "topk"])
def test_subclasses_keep_their_methods_through_copies_and_pickles(on_path, reducer):
    plain = tiny_model(**MERGED | {"reducer": reducer})
    plain.blocks[0].__class__, plain.blocks[1].__class__ = Wrapping, Doubling
    plain.blocks[2].attn.__class__ = Damped
    model = on_path(copy.deepcopy(plain))
    assert_same_logits(model, plain)
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert isinstance(twin.blocks[1], Doubling)
        assert torch.equal(twin(images_for(model)), model(images_for(model)))


class Balanced(helpers.UsesEverything):
    def reduce(self, tokens, context):
        reduction = super().reduce(tokens, context)
        context.add_loss("balance", reduction.mass.var(dim=1).mean())
        return reduction


def checkpointed(block, implementation=CheckpointImpl.NO_REENTRANT):
    return checkpoint_wrapper(block, implementation)


def with_blocks_wrapped(model, wrap):
    model = copy.deepcopy(model)
    model.blocks = torch.nn.ModuleList(map(wrap, model.blocks))
    return model


def losses_and_gradients(model):
    logits, losses = model.forward_with_losses(images_for(model))
    sum(losses.values(), logits.square().sum()).backward()
    return losses, [parameter.grad for parameter in model.parameters()]


STAGES = {"merge_after": [1, 2], "merge_tokens": [9, 5]}


@pytest.mark.parametrize("wrap", [checkpointed, partial(torch.compile, backend="eager")])
@pytest.mark.parametrize("settings", [{"reducer": "tome"}, own(Balanced)], ids=["tome", "own"])
def test_wrapped_blocks_give_the_same_losses_and_gradients(settings, wrap):
    model = tiny_model(**settings | STAGES)
    wrapped = with_blocks_wrapped(model, wrap)
    try:
        assert_close(losses_and_gradients(wrapped), losses_and_gradients(model))
    finally:
        torch.compiler.reset()


def test_checkpointed_blocks_work_on_every_path(on_path):
    model = tiny_model(reducer="adaptive", **STAGES)
    wrapped = on_path(with_blocks_wrapped(model, checkpointed))
    assert_close(losses_and_gradients(wrapped), losses_and_gradients(on_path(model)))


def test_reentrant_checkpointing_is_right_or_refused():
    reentrant = partial(checkpointed, implementation=CheckpointImpl.REENTRANT)
    model = tiny_model(reducer="tome", **STAGES)
    wrapped = with_blocks_wrapped(model, reentrant)
    assert_close(losses_and_gradients(wrapped), losses_and_gradients(model))
    with pytest.raises(RuntimeError, match="use_reentrant=False"):
        losses_and_gradients(with_blocks_wrapped(tiny_model(**own(Balanced)), reentrant))


@pytest.mark.parametrize("blocks", ["auto", "layers"])
def test_both_passes_of_reentrant_checkpointing_choose_the_same_tokens_in_bf16(blocks):
    model = tiny_model(heads=1, image_size=32, reducer="topk", merge_after=1, merge_tokens=40)
    model = vit.accelerate(model, "bf16", blocks=blocks).train()
    seen = []
    model.reducers["1"].register_forward_pre_hook(lambda _, given: seen.append(given[1].importance))
    model.reducers["1"].register_forward_hook(lambda *call: seen.append(call[2].tokens))
    model.blocks[0] = checkpointed(model.blocks[0], CheckpointImpl.REENTRANT)
    model(images_for(model, batch=max(3, torch.get_num_threads()))).sum().backward()
    assert len(seen) == 4
    assert all(map(torch.equal, seen[:2], seen[2:]))


def test_a_compiled_model_with_compiled_blocks_is_saved_under_its_plain_names(tmp_path):
    model = tiny_model(reducer="patchmerger", merge_after=1, merge_tokens=4).eval()
    images = images_for(model)
    expected = model(images)
    model.blocks[0] = torch.compile(model.blocks[0], backend="eager")
    for source in (model, vit.save_pretrained(torch.compile(model, backend="eager"), tmp_path)):
        assert_close(vit.load_pretrained(source)(images), expected)
