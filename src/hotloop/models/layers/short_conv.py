"""Defines the gated short convolution, which LFM2 and LFM3 have in place of attention in most layers."""

from dataclasses import dataclass

from hotloop.core.json_config import JsonConfig
from hotloop.graph.functions import Weights, linear
from hotloop.graph.ops import Tensor
from hotloop.graph.recurrent import convolve
from hotloop.weights.rules import MAX_CONV_KERNEL, Rule, cut, split_conv


@dataclass(frozen=True)
class ShortConv:
    """A block that computes `out(c * convolve(b * x))`, where b, c and x are projections of its input."""

    width: int
    kernel_size: int
    bias: bool = False

    def __call__(self, x: Tensor, w: Weights) -> Tensor:
        b, c, values = (linear(x, w[f"in_proj_{part}"], self.width, self.bias) for part in "bcx")
        return linear(c * convolve(b * values, w["conv"], self.kernel_size, self.bias), w["o_proj"], x.dim, self.bias)

    @property
    def layouts(self) -> tuple[Rule, ...]:
        """The rules that split its stored tensors."""
        parts = {f"in_proj_{part}": self.width for part in "bcx"}
        return cut(r"in_proj(?=\.)", parts), split_conv(r"\.conv\.weight$", ".conv.{}")


def read_short_conv(config: JsonConfig, kernel_size: int) -> ShortConv:
    """Reads the block's fields. `kernel_size` is the family's default."""
    kernel_size = config.get_int("conv_L_cache", kernel_size, maximum=MAX_CONV_KERNEL, minimum=2)
    return ShortConv(config.get_int("hidden_size"), kernel_size, config.get_bool("conv_bias", False))
