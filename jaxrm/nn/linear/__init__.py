"""A projection, split over `tp` by its outputs or by its inputs."""

import dataclasses

import jax
from flax import nnx
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from jaxrm.nn.linear.lora import Factors, LowRank, project_with_factors
from jaxrm.nn.linear.matmul import project, project_split
from jaxrm.nn.linear.nf4 import FourBitKernel
from jaxrm.nn.weight import Module, Weight, WeightFactory
from jaxrm.parallel.sharding import HEAD_AXES, RULES


class Linear(nnx.Module):
    """`shape` and `axes` are (outputs, inputs). The result has the input's type.

    `name` is its path in a layer. By that, `make` may give it two low-rank terms: `adapter`, which
    is frozen, and `lora`, which trains.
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
            FourBitKernel(make, shape, axes) if make.code_book else make.matrix(shape, axes)
        )
        self.bias: Weight | None = make.vector(shape[0], axes[0]) if bias else None
        self.name, self.first_slice = name, make.first_slices.get(name, name)
        borrows = self.first_slice != name
        self.adapter, self.lora = (
            LowRank(dataclasses.replace(make, trainable=trains), shape, axes, ranks[name], borrows)
            if name in ranks
            else None
            for ranks, trains in ((make.adapter_ranks, False), (make.lora_ranks, make.lora_trains))
        )
        self.inputs_are_split = RULES.get(axes[1] or "") == HEAD_AXES

    @property
    def kernel_trains(self) -> bool:
        return isinstance(self.kernel, Weight) and self.kernel.param_spec.trainable

    def factors(self, dtype: DTypeLike) -> list[Factors]:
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
    """A copy in which all slices of a fused tensor have the first one's `a`, as LoRA on it has."""
    layer = jax.tree.map(lambda array: array, layer)
    nodes = jax.tree.leaves(layer, is_leaf=lambda node: isinstance(node, Linear))
    linears = [node for node in nodes if isinstance(node, Linear)]
    by_name = {linear.name: linear for linear in linears}
    for linear in (linear for linear in linears if linear.first_slice != linear.name):
        first = by_name[linear.first_slice]
        for term, lender in ((linear.adapter, first.adapter), (linear.lora, first.lora)):
            if term is not None and lender is not None:
                term.a = lender.a
    return layer
