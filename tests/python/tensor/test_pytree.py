import io

import pytest
import ragtile
import torch
from reference import raw
from torch.utils import _pytree as pytree


@pytest.mark.parametrize(
    ("format", "paths"),
    [("mxfp4", [".data", ".scales"]), ("nvfp4", [".data", ".scales", ".global_scale"])],
)
def test_the_leaves_are_the_parts(format, paths):
    q = ragtile.quantize(torch.randn(4, 33), format, nibble_order="high_first")
    leaves, spec = pytree.tree_flatten_with_path(q)
    assert [pytree.keystr(path) for path, _ in leaves] == paths
    spec = pytree.treespec_loads(pytree.treespec_dumps(spec))
    again = pytree.tree_unflatten([leaf for _, leaf in leaves], spec)
    assert repr(again) == repr(q)
    assert raw(ragtile.dequantize(again)) == raw(ragtile.dequantize(q))


def test_a_leaf_may_be_any_object():
    q = ragtile.quantize(torch.randn(4, 32), "mxfp8")
    assert pytree.tree_leaves(pytree.tree_map(lambda part: part.shape[-1], q)) == [32, 1]


def test_a_weight_is_an_input_of_an_exported_program():
    class Product(torch.nn.Module):
        def forward(self, x, weight):
            return ragtile.linear(x, weight)

    x, first, second = torch.randn(3, 8, 64).unbind()
    file = io.BytesIO()
    torch.export.save(torch.export.export(Product(), (x, ragtile.quantize(first, "nvfp4"))), file)
    weight = ragtile.quantize(second, "nvfp4")
    assert raw(torch.export.load(file).module()(x, weight)) == raw(ragtile.linear(x, weight))
