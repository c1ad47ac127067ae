"""Format 1 as if it were today's: a Zarr 3 array for each weight and for AdamW's two moments.

Each chunk ends in a CRC-32C, which TensorStore checks.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
from etils import epath

from jaxrm.checkpoints.arrays import array_reader
from jaxrm.parallel.placement import Reader, extent
from jaxrm.parallel.sharding import Slot

FOLDERS = {"mu": "mean", "nu": "mean_square"}


def upgraded(state: dict[str, Any]) -> dict[str, Any]:
    """The contents of `state.json`, with the names that Optax's AdamW gives its state."""
    weights, optimizer = {}, {}
    for name, array in state["arrays"].items():
        shape, axes = array["shape"], array["axes"]
        layers = axes.count("layers")
        weights[name] = shape, axes, "float32", False
        optimizer[f"{name}.0.count"] = shape[:layers], axes[:layers], "int32", False
        optimizer |= {f"{name}.0.{moment}": (shape, axes, "float32", True) for moment in FOLDERS}
    groups = {"weights": weights} | ({"optimizer": optimizer} if "mean" in state["groups"] else {})
    return state | {"groups": groups, "checksums": None}


def readers(
    folder: epath.Path, group: str, slots: Mapping[str, Slot], updates: float
) -> dict[str, Reader]:
    def reader(name: str, slot: Slot) -> Reader:
        if group == "weights":
            return array_reader(folder / group / name, slot, driver="zarr3")
        weight, _, field = name.rpartition(".0.")
        if field == "count":
            return lambda index: np.full(extent(index), updates, slot.dtype)
        return array_reader(folder / FOLDERS[field] / weight, slot, driver="zarr3")

    return {name: reader(name, slot) for name, slot in slots.items()}
