import pytest
import ragtile
import reference
import torch
from operands import FP8, assert_rows_equal, ones

BAD_OFFSETS = [
    ([-1, 4, 8], 0),
    ([5, 3, 8], 1),
    ([3, 5, 9], 2),
    ([2**31 - 1, -(2**31), 8], 0),
]


def int32(values, device):
    return torch.tensor(values, dtype=torch.int32, device=device)


@pytest.mark.parametrize(("ends", "group"), BAD_OFFSETS)
def test_bad_offsets_raise_and_name_the_group(device, ends, group):
    a, b, _ = ones([3, 2, 3], 128, 128, device)
    out = torch.full((8, 128), 7.0, device=device)
    with pytest.raises(ValueError, match=rf"offs\[{group}\] is {ends[group]}; group {group} must"):
        ragtile.grouped_gemm(a, b, int32(ends, device), out=out, validate=device.type == "cuda")
    assert (out == 7).all()


@pytest.mark.gpu
@pytest.mark.parametrize("n", [100, 512])
@pytest.mark.parametrize("dtype", reference.FLOATS)
@pytest.mark.parametrize("ends", [ends for ends, _ in BAD_OFFSETS])
def test_unchecked_bad_offsets_give_nan_and_harm_nothing(ends, dtype, n):
    a, b, offs = ones([3, 2, 3], n, 128, "cuda")
    guarded = torch.zeros(24, n, dtype=dtype, device="cuda")
    ragtile.grouped_gemm(a, b, int32(ends, "cuda"), out=guarded[8:16], zero_tail=False)
    assert guarded[8:16].isnan().all()
    assert guarded.isnan().sum() == 8 * n
    assert_rows_equal(ragtile.grouped_gemm(a, b, offs), reference.grouped_gemm(a, b, [3, 2, 3]))


@pytest.mark.parametrize("count", [-1, 5, 2**31 - 1])
def test_bad_counts(device, count):
    a, b, _ = ones([4, 4], 128, 128, device)
    a = ragtile.Quantized(a.data.view(2, 4, 128), a.scales.view(2, 4, 1), a.format)
    counts = int32([4, count], device)
    with pytest.raises(ValueError, match=rf"counts\[1\] is {count}; group 1 must have from 0 to 4"):
        ragtile.masked_grouped_gemm(a, b, counts, validate=True)
    if device.type == "cuda":
        assert ragtile.masked_grouped_gemm(a, b, counts).isnan().all()


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"a": torch.ones(8, 128)}, TypeError, "a is of type Tensor; it must be a Quantized"),
        ({"a": ones([8], 8, 128, "cpu")[1]}, ValueError, "a has format fp8_128x128"),
        ({"b": ones([3, 5], 128, 256, "cpu")[1]}, ValueError, r"\[2, 128, 256\]; their last"),
        ({"offs": [3, 8]}, TypeError, "offs is of type list"),
        ({"offs": torch.tensor([3, 8])}, TypeError, "offs is torch.int64; it must be torch.int32"),
        ({"offs": int32([8], "cpu")}, ValueError, r"offs has shape \[1\]; it must be \[2\]"),
        ({"offs": int32([3, 8], "meta")}, ValueError, "one device"),
        ({"bias": torch.ones(128)}, ValueError, r"bias has shape \[128\]; it must be \[2, 128\]"),
        ({"bias": torch.ones(2, 128).double()}, TypeError, "bias is torch.float64"),
        ({"bias": torch.ones(2, 128, requires_grad=True)}, ValueError, "bias requires a gradient"),
        ({"out": torch.ones(9, 128)}, ValueError, r"out has shape \[9, 128\]; it must be \[8, 128"),
        ({"out": torch.ones(128, 8).T}, ValueError, "out has row stride 1 .* contiguous"),
        ({"out": torch.ones(8, 128), "out_dtype": torch.float16}, TypeError, "must agree"),
        ({"out_dtype": torch.int8}, TypeError, "out_dtype is torch.int8"),
        ({"zero_tail": "no"}, TypeError, "zero_tail is 'no'"),
        ({"max_sms": 0}, ValueError, "max_sms is 0"),
    ],
)
def test_errors_name_the_argument(change, error, message):
    arguments = dict(zip(("a", "b", "offs"), ones([3, 5], 128, 128, "cpu"), strict=True))
    with pytest.raises(error, match=message):
        ragtile.grouped_gemm(**arguments | change)


def test_out_must_not_overlap_an_input(device):
    a, b, offs = ones([3, 5], 128, 128, device)
    out = torch.ones(8, 128, device=device)
    with pytest.raises(ValueError, match="out overlaps bias"):
        ragtile.grouped_gemm(a, b, offs, bias=out[:2], out=out)


def test_writing_to_out_is_seen_by_autograd():
    out = torch.ones(8, 128)
    loss = (torch.ones(8, 128, requires_grad=True) * out).sum()
    ragtile.grouped_gemm(*ones([3, 5], 128, 128, "cpu"), out=out)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def repeated(format, *shape):
    """Takes no memory, whatever its shape."""
    scale_shape = (*shape[:-2], -(-shape[-2] // reference.BLOCKS[format][0]), 1)
    return ragtile.Quantized(
        torch.zeros((), dtype=FP8).expand(shape), torch.ones(()).expand(scale_shape), format
    )


def test_limits_are_refused_at_once():
    b = repeated("fp8_128x128", 1, 4096, 16)
    with pytest.raises(ValueError, match="limit is 2147483647 rows"):
        ragtile.gemm(repeated("fp8_1x128", 2**31, 16), b)
    with pytest.raises(ValueError, match=r"b has shape .* limit is 2147483647 rows"):
        ragtile.gemm(repeated("fp8_1x128", 2**20, 16), repeated("fp8_128x128", 2**33, 16))
    groups = 2**20 + 1
    with pytest.raises(ValueError, match=f"b has {groups} groups; the limit is {2**20}"):
        ragtile.grouped_gemm(
            repeated("fp8_1x128", 1, 128),
            repeated("fp8_128x128", groups, 4096, 128),
            torch.zeros(groups, dtype=torch.int32),
        )


@pytest.mark.gpu
@pytest.mark.parametrize("stray", ["a", "b", "offs"])
def test_mixed_devices(stray):
    arguments = dict(zip(("a", "b", "offs"), ones([3, 5], 128, 128, "cuda"), strict=True))
    arguments[stray] = arguments[stray].to("cpu")
    with pytest.raises(ValueError, match="all tensors must be on one device"):
        ragtile.grouped_gemm(**arguments)


@pytest.mark.parametrize("capacity", [1, 2])
def test_a_masked_out_with_gaps_is_refused(capacity):
    a, b, _ = ones([capacity] * 3, 4, 128, "cpu")
    a = ragtile.Quantized(a.data.view(3, capacity, 128), a.scales.view(3, capacity, 1), a.format)
    out = torch.zeros(3, capacity + 1, 4)[:, :capacity]
    with pytest.raises(ValueError, match=r"out has its groups \d+ elements apart"):
        ragtile.masked_grouped_gemm(a, b, int32([1, 0, 1], "cpu"), out=out)
