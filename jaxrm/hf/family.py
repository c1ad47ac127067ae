"""What jaxrm needs to know about one architecture. One table serves import and export."""

import dataclasses
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from jaxrm.errors import UserError
from jaxrm.hf.multimodal import Multimodal
from jaxrm.hf.reading.tensors import Tensor
from jaxrm.hf.rope import context_of
from jaxrm.models.spec import DecoderSpec, LayerSpec


@dataclasses.dataclass(frozen=True, kw_only=True)
class Stacking:
    """How `transformers` 5 holds a layer's experts: as `gate_up_proj` and `down_proj`."""

    experts: str = "mlp.experts"
    router: str | None = "mlp.gate"
    """None if it is a projection like any other, and not a bare parameter."""
    transposed: bool = False
    """Each expert's kernel is (inputs, outputs)."""
    always: bool = False
    """`transformers` reads no tensors of single experts. The table must then fuse gate and up."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Family:
    model_type: str
    class_prefix: str
    """`Llama`, as in `LlamaPreTrainedModel`."""
    spec: Callable[[Any], DecoderSpec]
    """From a `transformers` config."""
    root: str
    """The backbone's name inside a model with a head."""
    modules: Mapping[str, str]
    """From our modules to theirs under `root`. `layers` names the list of layers."""
    layer_modules: Mapping[str, str]
    """From our modules to theirs, inside a layer. Where several of ours have one name, their
    tensor is fused: it holds the rows of each of ours, in the order of this table.
    An entry for a single weight of ours gives their tensor's whole name.
    A `*` stands for an expert's number."""
    rows: Mapping[str, Callable[[LayerSpec], np.ndarray]] = dataclasses.field(default_factory=dict)
    """For a module of ours whose rows have another order in their tensor: where each stands."""
    lm_head: str = "lm_head"
    token_head: str = "score"
    """The head's name in the token classifier. In sequence classifiers it is always `score`."""
    conv1d: bool = False
    """Kernels are stored as (inputs, outputs)."""
    ignored: str = r"rotary_emb\.inv_freq"
    """Matches the ends of the names of buffers that old files hold."""
    respelt: Callable[[dict[str, Tensor]], dict[str, Tensor]] = dict
    """Gives a file's tensors the table's names, where `transformers` converts them as it loads."""
    per_layer_keys: tuple[str, ...] = ()
    """The settings that its `per_layer_config` may hold."""
    older_keys: Callable[[Any], dict[str, Any]] = lambda config: {}
    """Gives the settings that an export also needs under the names of earlier `transformers`."""
    rope_keys: Mapping[str, str] = dataclasses.field(
        default_factory=lambda: {"rope_theta": "rope_theta"}
    )
    """From keys of `rope_parameters` to the top-level keys that `transformers` 4 reads.
    Empty if that version has no RoPE for this family."""
    rope_bases: Mapping[str, str] = dataclasses.field(default_factory=dict)
    """Where each type of layer has its own RoPE: from the type to version 4's key for its base."""
    multimodal: Multimodal | None = None
    """The architecture that holds this one as its text model."""
    claims: Callable[[Mapping[str, Any]], bool] = lambda raw: False
    """Whether `transformers` takes a config with another `model_type` for one of this family."""
    pad_row_is_frozen: bool = True
    """Whether `transformers` gives the embedding of `pad_token_id` no gradient."""
    lora_on_experts: bool = True
    """Whether PEFT's `target_modules` can name the routed experts and their router."""
    stacking: Stacking = Stacking()

    @property
    def stack(self) -> str:
        """The name of the list of layers."""
        return f"{self.root}.{self.modules['layers']}"

    def variant(
        self,
        model_type: str,
        class_prefix: str,
        spec: Callable[[Any], DecoderSpec],
        layer_modules: Mapping[str, str] | None = None,
        **changes: Any,
    ) -> "Family":
        """Another family, whose `layer_modules` are laid over this one's."""
        changes.setdefault("multimodal", None)
        changes["layer_modules"] = {**self.layer_modules, **(layer_modules or {})}
        return dataclasses.replace(
            self, model_type=model_type, class_prefix=class_prefix, spec=spec, **changes
        )

    def slices_of(self, theirs: str) -> list[str]:
        """Our modules for one of theirs inside a layer: several, if it is fused."""
        inside = [ours for ours, other in self.layer_modules.items() if other == theirs]
        return inside or [ours for ours, other in self.modules.items() if other == theirs]

    def in_layer(self, module: str) -> tuple[int, str]:
        """The layer that one of their modules is in, and its path in `layer_modules`.

        A projection beside the embeddings trains if layer 0 does, and counts as part of it.
        """
        if not module.startswith(f"{self.stack}."):
            return 0, module.removeprefix(f"{self.root}.")
        layer, path = module.removeprefix(f"{self.stack}.").split(".", 1)
        return int(layer), re.sub(r"(?<=\bexperts\.)\d+", "*", path)

    def unused(self, spec: DecoderSpec) -> str:
        """As `ignored`, and what files hold for the keys and values of layers that borrow them."""
        patterns = [self.ignored]
        for i, layer in enumerate(spec.layers):
            for part in ("k", "v", "k_norm") if layer.lender is not None else ():
                module = f"{self.stack}.{i}.{self.layer_modules[f'attention.{part}']}"
                patterns.append(rf"{re.escape(module)}\.\w+")
        return "|".join(patterns)


def decoder(config: Any, layers: Iterable[LayerSpec], **differences: Any) -> DecoderSpec:
    """These layers, between the embeddings and the last norm that nearly every family has."""
    layers = tuple(layers)
    if any(layer.window is not None and layer.window < 1 for layer in layers):
        raise UserError("The model's sliding window must hold at least one token, or be null.")
    return DecoderSpec(
        vocab=config.vocab_size,
        hidden=config.hidden_size,
        layers=layers,
        norm=layers[0].norm,
        tied=config.tie_word_embeddings,
        **context_of(config) | differences,
    )
