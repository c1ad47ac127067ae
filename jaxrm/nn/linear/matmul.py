"""Define the one matmul that every projection uses."""

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from jaxrm.nn import target


def project(
    x: Float[Array, "... inputs"],
    kernel: Float[Array, "outputs inputs"],
    result_type: DTypeLike | None = None,
) -> Float[Array, "... outputs"]:
    """Return `x @ kernel.T` in the kernel's type. Kernels have the layout of PyTorch's `Linear`."""
    # Given more than two axes, XLA's CPU backend transposes slowly for the kernel's gradient.
    flat = x.reshape(-1, x.shape[-1]).astype(kernel.dtype)
    result_type = sum_type = result_type or kernel.dtype
    # A router stays exact in a 16-bit model, whose program would round float32 operands to TF32.
    precision = "highest" if kernel.dtype == jnp.float32 else None
    if target.on_cpu():  # Its float32 code gives the same results much faster.
        flat, kernel = flat.astype(jnp.float32), kernel.astype(jnp.float32)
        sum_type = jnp.float32
    y = jnp.einsum("ti,oi->to", flat, kernel, precision=precision, preferred_element_type=sum_type)
    return y.astype(result_type).reshape(*x.shape[:-1], -1)


@jax.custom_vjp
def project_split(x: Array, kernel: Array) -> Array:
    """Compute `project` for a kernel whose gradient is reduce-scattered.

    That gradient is computed before `dx`, so its collective overlaps with the matmul for `dx`. A
    GPU's compiler would leave the kernels' gradients to the layer's end, and wait for the last one.
    """
    return project(x, kernel)


def _project_split_bwd(saved: tuple[Array, Array], dy: Array) -> tuple[Array, Array]:
    x, kernel = saved
    (d_kernel,) = jax.linear_transpose(lambda k: project(x, k), kernel)(dy)
    dy, d_kernel = lax.optimization_barrier((dy, d_kernel))
    (dx,) = jax.linear_transpose(lambda a: project(a, kernel), x)(dy)
    return dx, d_kernel


project_split.defvjp(lambda x, kernel: (project(x, kernel), (x, kernel)), _project_split_bwd)
