import pytest
import ragtile
import torch
from reference import raw


@pytest.mark.parametrize("format", ["fp8_1x128", "fp8_128x128", "mxfp8", "mxfp4", "nvfp4"])
@pytest.mark.parametrize("padding", [(0, 0, 0, 0), (0, 58, 0, 11)])
def test_it_gives_the_bytes_of_quantize_on_the_padded_matrix(device, format, padding):
    x = torch.randn(5, 70, device=device)
    padded, options = torch.nn.functional.pad(x, padding), {}
    if format == "nvfp4":
        options["global_scale"] = 0.01
    out = ragtile.quantize(torch.full_like(padded, 3), format, **options)
    ragtile.quantize_into(out, x)
    expected = ragtile.quantize(padded, format, **options)
    assert (raw(out.data), raw(out.scales)) == (raw(expected.data), raw(expected.scales))


def test_what_it_cannot_fill_is_refused():
    out = ragtile.quantize(torch.ones(4, 32), "mxfp8", scale_layout="swizzled")
    with pytest.raises(ValueError, match="out"):
        ragtile.quantize_into(out, torch.ones(5, 32))
    with pytest.raises(ValueError, match="x requires a gradient"):
        ragtile.quantize_into(out, torch.ones(4, 32, requires_grad=True))
    out.scales = out.scales.mT.contiguous().mT
    with pytest.raises(ValueError, match="must be contiguous"):
        ragtile.quantize_into(out, torch.ones(4, 32))
