"""A model on a mesh, as a Flax NNX module."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.experimental import multihost_utils
from jax.sharding import Mesh
from jax.typing import ArrayLike
from jaxtyping import Array, Float

from jaxrm.checkpoints.checkpoint import Checkpoint, Progress
from jaxrm.config.run import Config
from jaxrm.data.score_spec import ScoreSpec
from jaxrm.data.tokenization.texts import Tokenization
from jaxrm.errors import UserError
from jaxrm.hf.definition import ModelDefinition
from jaxrm.hf.trained import TrainedModel
from jaxrm.hf.writing.export import Format, export
from jaxrm.models.padded import PaddedForward, is_padded_on_left, padded_shape
from jaxrm.nn.weight import FLOAT32, bind, weights_of
from jaxrm.parallel import hosts
from jaxrm.parallel.blocks import shard_reader
from jaxrm.parallel.placement import Index, Reader
from jaxrm.planning.planner import Planner
from jaxrm.storage.paths import locate

StoredType = Literal["float32", "bfloat16", "float16"]


@dataclasses.dataclass(frozen=True, eq=False)
class ModelSetup:
    """All of a `Model` but its arrays. A trainer replaces it when it changes how texts are read."""

    planner: Planner
    config: Config
    """The settings that it was loaded with, or once it has trained, those of its trainer."""
    tokenization: Tokenization
    score_spec: ScoreSpec
    objective: Mapping[str, Any]
    """What is saved of the loss that trained it. It is empty for a model from elsewhere."""
    progress: Progress | None = None
    """Where its training stands, if a trainer here has taken a step or loaded a checkpoint."""


class Model(nnx.Module):
    """A Hugging Face causal LM with a head, whose weights are sharded over a mesh.

    `jaxrm.load_model` makes one. It is an ordinary NNX module, so `nnx.jit`, `nnx.value_and_grad`
    and `nnx.Optimizer` work on it. The weights that train are its `nnx.Param`s, in float32. Each
    holds that weight of all layers, and is padded with zeros where the mesh does not divide it.
    """

    def __init__(self, setup: ModelSetup, saved: Checkpoint | None = None) -> None:
        """Read the pretrained weights onto the devices, or those that train from `saved`."""
        self.setup = setup
        definition = self.definition
        if saved:
            arrays = saved.place("weights", definition.trainable, self.mesh)
            arrays |= self.initial_weights(definition.frozen)
        else:
            arrays = self.initial_weights(definition.param_specs)
        self.network = bind(definition.network, arrays)
        pad_id, bos_id = self.tokenizer.pad_token_id, self.tokenizer.bos_token_id
        pad_id = self.tokenizer.eos_token_id if pad_id is None else pad_id
        pad = -1 if pad_id is None else pad_id, 2 if pad_id == bos_id else 1
        self._padded = PaddedForward(definition.network, self.mesh, pad)

    def __call__(
        self, ids: ArrayLike, lengths: ArrayLike | None = None
    ) -> Float[Array, "texts outputs"]:
        """Return the head's outputs at each text's last token, in float32.

        Args:
            ids: Token ids with the shape (texts, length), padded on the right with any value.
            lengths: The number of tokens in each text. By default no text is padded. A text of
                length 0 scores 0. An id or a length that is out of range, or padding on the left,
                raises `UserError`. Under `jit`, where that is impossible, the text scores NaN.
        """
        if self.definition.head is None:
            raise UserError(
                "The model has no head. Load it with outputs=1, or call `model.hidden`."
            )
        return self._compute(ids, lengths, hidden=False)

    def hidden(
        self, ids: ArrayLike, lengths: ArrayLike | None = None
    ) -> Float[Array, "texts length hidden"]:
        """Return each token's last hidden state, after the final norm, in float32.

        The arguments are those of a call. The states of padding are 0.
        """
        return self._compute(ids, lengths, hidden=True)

    def export(
        self, folder: str | Path, *, format: Format = "auto", dtype: StoredType = "float32"
    ) -> None:
        """Write the present weights as a folder that stock `transformers` or PEFT loads.

        Args:
            folder: Where to write. An earlier export there is replaced.
            format: "auto" is an adapter for a model with LoRA, and otherwise "merged".
            dtype: The type of the stored weights. Only float32 keeps them exactly.
        """
        trained = self.as_trained()
        hosts.on_primary(lambda: export(trained, locate(folder), dtype, format))

    @property
    def tokenizer(self) -> Any:
        """The model's `transformers` tokenizer."""
        return self.setup.tokenization.tokenizer

    @property
    def mesh(self) -> Mesh:
        """The `jax.sharding.Mesh` that holds the weights, with the axes dp, fsdp, cp and tp."""
        return self.setup.planner.mesh

    @property
    def hidden_size(self) -> int:
        """The width of a hidden state."""
        return self.definition.spec.hidden

    @property
    def definition(self) -> ModelDefinition:
        """Which weights exist, which of them train, and where they come from. This is internal."""
        return self.setup.planner.definition

    @property
    def weights(self) -> dict[str, jax.Array]:
        """The present arrays, under the names that checkpoints give them."""
        return {name: weight.get_value() for name, weight in weights_of(self.network).items()}

    def initial_weights(self, param_specs: Mapping[str, Any]) -> dict[str, jax.Array]:
        """Return new arrays for some of the weights, as they were before any training."""
        if not param_specs:
            return {}
        definition, seed = self.definition, self.setup.config.train.seed
        return hosts.together(
            lambda: definition.place(param_specs, definition.initial_readers(seed), self.mesh)
        )

    def as_trained(self) -> TrainedModel:
        """Return the model in the form that is exported or scored. Every process calls this."""
        setup, exact = self.setup, self.definition.for_training(FLOAT32, tp=1)
        # Frozen weights come from their files, which have not been rounded to the compute type.
        readers = exact.initial_readers(setup.config.train.seed) if exact.frozen else {}
        weights = weights_of(self.network)
        readers |= {name: _reader(weights[name]) for name in exact.trainable}
        objective = dict(setup.objective)
        return TrainedModel(exact, readers, setup.tokenization, setup.score_spec, objective)

    def _compute(self, ids: Any, lengths: Any, hidden: bool) -> Array:
        ids, lengths = self._checked_inputs(ids, lengths)
        planner = self.setup.planner
        rows, length = padded_shape(len(ids), ids.shape[1], planner.shape)
        execution = planner.padded_execution(rows * length // planner.shape.data_shards)
        return self._padded.compute(self.weights, ids, lengths, execution=execution, hidden=hidden)

    def _checked_inputs(self, ids: Any, lengths: Any) -> tuple[Any, Any]:
        ids = _integers(ids, "ids")
        if ids.ndim != 2 or not ids.size:
            raise UserError(f"ids should have the shape (texts, length), not {ids.shape}.")
        texts, length = ids.shape
        lengths = np.full(texts, length) if lengths is None else _integers(lengths, "lengths")
        if lengths.shape != (texts,):
            raise UserError(
                f"lengths should have the shape ({texts},), not {lengths.shape}. For an attention "
                "mask, pad on the right and pass `mask.sum(1)`."
            )
        if _is_on_host(ids) and _is_on_host(lengths):
            host_ids, host_lengths = np.asarray(ids), np.asarray(lengths)
            if host_lengths.min() < 0 or host_lengths.max() > length:
                raise UserError(f"Each of lengths should lie between 0 and {length}.")
            if is_padded_on_left(host_ids, host_lengths, self._padded.pad).any():
                raise UserError('The ids are padded on the left. Pass padding_side="right".')
            tokens = host_ids[np.arange(length) < host_lengths[:, None]]
            if tokens.min(initial=0) < 0:
                raise UserError(f"A text has the id {tokens.min()}. Pad on the right.")
            self.definition.spec.check_tokens(int(host_lengths.max()), int(tokens.max(initial=0)))
        return ids, lengths


def _integers(values: Any, name: str) -> Any:
    try:
        array = values if isinstance(values, jax.Array) else np.asarray(values)
    except ValueError:
        raise UserError(f"The rows of {name} differ in length. Pad them on the right.") from None
    if not jnp.issubdtype(array.dtype, jnp.integer):
        raise UserError(f"{name} should hold integers, not {array.dtype}.")
    return array


def _is_on_host(array: Any) -> bool:
    """Return whether this process can read all of an array's values."""
    if isinstance(array, jax.core.Tracer):
        return False
    return not isinstance(array, jax.Array) or array.is_fully_addressable


def _reader(weight: nnx.Variable) -> Reader:
    """Return a reader of a weight. One that spans hosts is gathered now, as threads read it."""
    if not weight.get_value().is_fully_addressable:
        return multihost_utils.process_allgather(weight.get_value(), tiled=True).__getitem__

    def read(index: Index) -> np.ndarray:
        return shard_reader(weight.get_value())(index)

    return read
