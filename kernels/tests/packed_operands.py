"""Random quantised matrices, each with the weights that it stands for, worked out apart from the kernels."""

import numpy as np
import pytest
import torch
import triton.language as tl
from triton.runtime import interpreter

from tandem_kernels.quantized.inputs import in_bytes
from tandem_kernels.quantized.packed import Coding, Packed, pack

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
CODINGS = {
    "fp8 rows": Coding("fp8", rounds=True),
    "fp8 blocks": Coding("fp8", 128, 128, rounds=True),
    "fp8 blocks alone": Coding("fp8", 128, 128),
    "int8 rows": Coding("int8", rounds=True),
    "int8 offsets": Coding("int8", 16),
    "int4": Coding("int4", 128),
    "int4 offsets order": Coding("int4", 32),
    "int4 rows offsets": Coding("int4"),
    "fp4": Coding("fp4", 32),
}


def random_packed(name, outputs, inputs, paired, dtype, device):
    coding = CODINGS[name]
    codes = torch.randint(2**coding.bits, (outputs, inputs), device=device).byte()
    if coding.code == "fp8":
        codes[codes & 127 == 127] = 0  # NaN
        values = codes.view(torch.float8_e4m3fn).float()
    elif coding.code == "fp4":
        values = E2M1.to(device)[codes.long() % 8] * (1 - 2 * (codes // 8).float())
    else:
        values = codes.view(torch.int8).float() - 8 * (coding.code == "int4")

    row, column = torch.arange(outputs, device=device), torch.arange(inputs, device=device)
    if coding.height > 1:
        row = row // 256 + row % 2 * -(-outputs // 256) if paired else row // 128
    at, shape = (row[:, None], column // (coding.group or inputs)), (row.max() + 1, coding.groups(inputs))
    held = torch.float32 if coding.code == "fp8" or coding.rounds else dtype
    scales = ((0.5 + torch.rand(shape, device=device)) / values.std() * inputs**-0.5).to(held)
    exact, offsets, order = values * scales[at], None, None
    if "offsets" in name:
        offsets = (torch.randn(shape, device=device) * 0.3 * inputs**-0.5).to(held)
        exact += offsets[at]
    if "order" in name:
        order = torch.randperm(inputs, device=device).int()
        exact = torch.empty_like(exact).index_copy(1, order.long(), exact)
    return Packed(coding, inputs, pack(codes, coding).contiguous(), scales, offsets, order, paired), exact


def as_rounded(x, norm, coding):
    """The kernel's own rounding, since a tie that falls the other way is no error of the product."""
    codes, scales = in_bytes(x, norm, coding)
    spread = scales.t()[: len(x)].repeat_interleave(coding.group or codes.shape[1], 1)
    return (codes.float() * spread)[:, : x.shape[1]]


@pytest.fixture(autouse=True)
def fp8_as_a_gpu_rounds_it(monkeypatch):
    """Triton's interpreter loses the carry when a mantissa rounds up, which halves the value."""
    convert = interpreter._convert_float

    def by_torch(values, source, target, rounding):
        if (source, target) != (tl.float32, tl.float8e4nv):
            return convert(values, source, target, rounding)
        exact = torch.from_numpy(np.array(values)).clamp(-448, 448)
        return exact.to(torch.float8_e4m3fn).view(torch.uint8).numpy()

    monkeypatch.setattr(interpreter, "_convert_float", by_torch)
