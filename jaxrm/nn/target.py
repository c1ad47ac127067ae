"""Find out which kind of device the program that is being traced will run on."""

import jax


def on_cpu() -> bool:
    """Return whether the program will run on a CPU.

    This asks the mesh, so a program that is compiled on a CPU for a GPU is the GPU's own.
    """
    device = jax.sharding.get_abstract_mesh().abstract_device
    return (jax.default_backend() if device is None else device.platform) == "cpu"
