"""A SwiGLU MLP on PyTorch's kernels for quantised weights. Each is two tensors: values and scales."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch.nn import functional

Quantized = tuple[torch.Tensor, torch.Tensor]

INT4_GROUP = 128


def to_fp8(matrix: torch.Tensor) -> Quantized:
    """With a scale for each row."""
    scales = (
        matrix.abs().amax(dim=1, keepdim=True).float().clamp(min=1e-12) / torch.finfo(torch.float8_e4m3fn).max
    )
    return (matrix.float() / scales).to(torch.float8_e4m3fn), scales


def fp8_linear(x: torch.Tensor, weight: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    rows, row_scales = to_fp8(x)
    return torch._scaled_mm(rows, weight.t(), row_scales, scales.t(), out_dtype=x.dtype)


def to_int4(weight: torch.Tensor) -> Quantized:
    """The kernel reads an element q as (q - 8) * scale + offset."""
    groups = weight.float().unflatten(1, (-1, INT4_GROUP))
    least = groups.amin(dim=2, keepdim=True)
    scales = (groups.amax(dim=2, keepdim=True) - least) / 15
    codes = ((groups - least) / scales).round().to(torch.uint8).flatten(1)
    packed = torch._convert_weight_to_int4pack(codes[:, ::2] << 4 | codes[:, 1::2], 8)
    return packed, torch.cat([scales, least + 8 * scales], dim=2).transpose(0, 1).contiguous().to(
        weight.dtype
    )


def int4_linear(x: torch.Tensor, weight: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    return torch._weight_int4pack_mm(x, weight, INT4_GROUP, scales)


@dataclass(frozen=True)
class Format:
    quantize: Callable[[torch.Tensor], Quantized]
    linear: Callable[[torch.Tensor, torch.Tensor, torch.Tensor], torch.Tensor]
    tolerance: float  # Of the relative L2 error, against the weights before they were quantised.

    def mlp(self, x: torch.Tensor, *parts: torch.Tensor) -> torch.Tensor:
        """The parts are those of the gate with up, and then those of down."""
        gate, up = self.linear(x, parts[0], parts[1]).chunk(2, dim=-1)
        return self.linear(functional.silu(gate) * up, parts[2], parts[3])


# Rounding loses about 0.027 of an FP8 operand and 0.1 of an int4 one.
# The MLP has six of the first kind, or three of the second.
FORMATS = {"fp8-channel": Format(to_fp8, fp8_linear, 0.09), "int4": Format(to_int4, int4_linear, 0.24)}
