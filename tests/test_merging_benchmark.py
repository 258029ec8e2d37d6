"""The count of operators that the merging benchmark prints."""

import pytest
import torch

from benchmarks.merging import reducer_operators
from tests.vit.helpers import Spy, own, tiny_model


def test_only_what_the_reducers_dispatch_is_counted():
    model = tiny_model(**own(Spy, [1, 2], [9, 4]))
    assert [str(each) for each in reducer_operators(model)] == ["aten.slice.Tensor"] * 2


@pytest.mark.parametrize(
    "reducer", ["adaptive", "tome", "tofu", "topk", "evit", "diffrate", "transforming"]
)
def test_a_reducer_of_fixed_count_never_reads_a_value_back_from_the_device(reducer):
    model = tiny_model(reducer=reducer, merge_after=[1, 2], merge_tokens=[9, 4])
    operators = reducer_operators(model)
    waits = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
    # Indexing has the second tag for the sake of masks, and these reducers index by integers.
    assert {str(each) for each in operators if waits & set(each.tags)} <= {"aten.index.Tensor"}
    assert len(operators) > 4
