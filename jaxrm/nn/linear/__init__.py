"""Define the linear layer, which `tp` splits by its outputs or by its inputs."""

import dataclasses
from collections.abc import Mapping

import jax
from flax import nnx
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from jaxrm.nn.linear.lora import LoraWeights, LowRank, project_with_factors
from jaxrm.nn.linear.matmul import project, project_split
from jaxrm.nn.linear.nf4 import FourBitKernel
from jaxrm.nn.weight import Module, Weight, WeightFactory
from jaxrm.parallel.sharding import HEAD_AXES, RULES


class Linear(nnx.Module):
    """This is a linear layer, with an optional bias, LoRA terms and four-bit kernel.

    `shape` and `axes` are (outputs, inputs), and the result has the input's type. `name` is its
    dotted path in a decoder layer. By that name, `make` may give it two low-rank terms: `adapter`,
    which is frozen, and `lora`, which trains.
    """

    def __init__(
        self,
        make: WeightFactory,
        shape: tuple[int, int],
        axes: tuple[str | None, str | None],
        bias: bool,
        name: str = "",
    ) -> None:
        self.kernel: Weight | FourBitKernel = (
            FourBitKernel(make, shape, axes) if make.quant_type else make.matrix(shape, axes)
        )
        self.bias: Weight | None = make.vector(shape[0], axes[0]) if bias else None
        self.name = name
        self.first_slice = make.first_slices.get(name, name)

        def low_rank(ranks: Mapping[str, int], trainable: bool) -> LowRank | None:
            if name not in ranks:
                return None
            factory = dataclasses.replace(make, trainable=trainable)
            return LowRank(factory, shape, axes, ranks[name], shares_a=self.first_slice != name)

        self.adapter = low_rank(make.adapter_ranks, trainable=False)
        self.lora = low_rank(make.lora_ranks, trainable=make.lora_trains)
        self.inputs_are_split = RULES.get(axes[1] or "") == HEAD_AXES

    @property
    def kernel_trains(self) -> bool:
        return isinstance(self.kernel, Weight) and self.kernel.param_spec.trainable

    def factors(self, dtype: DTypeLike) -> list[LoraWeights]:
        """Return the factors of each low-rank term."""
        return [term.factors(dtype) for term in (self.adapter, self.lora) if term is not None]

    def __call__(self, x: Float[Array, "... inputs"]) -> Float[Array, "... outputs"]:
        kernel = self.kernel.gathered(x.dtype)
        if factors := self.factors(x.dtype):
            y = project_with_factors(x, kernel, factors)
        elif isinstance(self.kernel, Weight) and self.kernel_trains and self.kernel.is_split:
            y = project_split(x, kernel)
        else:
            y = project(x, kernel)
        if self.inputs_are_split:
            y = lax.psum(y, HEAD_AXES)
        return y if self.bias is None else y + self.bias.local(y.dtype)


def with_shared_factors(layer: Module) -> Module:
    """Return a copy in which all slices of a fused projection use the first one's LoRA `a`.

    That is what LoRA on the fused tensor computes.
    """
    layer = jax.tree.map(lambda array: array, layer)
    nodes = jax.tree.leaves(layer, is_leaf=lambda node: isinstance(node, Linear))
    linears = [node for node in nodes if isinstance(node, Linear)]
    by_name = {linear.name: linear for linear in linears}
    for linear in linears:
        if linear.first_slice == linear.name:
            continue
        first = by_name[linear.first_slice]
        for term, first_term in ((linear.adapter, first.adapter), (linear.lora, first.lora)):
            if term is not None and first_term is not None:
                term.a = first_term.a
    return layer
