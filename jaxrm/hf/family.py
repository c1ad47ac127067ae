"""A `Family` describes one `transformers` architecture, for both import and export."""

import dataclasses
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from jaxrm.errors import UserError
from jaxrm.hf.multimodal import Multimodal
from jaxrm.hf.reading.tensors import Tensor
from jaxrm.hf.rope import context_limit
from jaxrm.models.spec import DecoderSpec, LayerSpec


@dataclasses.dataclass(frozen=True, kw_only=True)
class MoELayout:
    """This says how `transformers` 5 stacks an MoE layer into `gate_up_proj` and `down_proj`."""

    experts: str = "mlp.experts"
    """The module that holds the two stacked tensors, inside a layer."""
    router: str | None = "mlp.gate"
    """The router's module if its weight is a bare parameter, or None if it is an `nn.Linear`."""
    transposed: bool = False
    """Whether each expert's kernel is stored as (inputs, outputs)."""
    always_stacked: bool = False
    """Whether `transformers` reads no per-expert tensors. `layer_modules` must fuse gate and up."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Family:
    """A family turns a `transformers` config into a spec, and maps jaxrm's modules to HF's."""

    model_type: str
    class_prefix: str
    """The start of its class names, such as `Llama` in `LlamaPreTrainedModel`."""
    spec: Callable[[Any], DecoderSpec]
    """The function that makes a `DecoderSpec` from a `transformers` config."""
    root: str
    """The backbone's attribute in a model with a head: its `base_model_prefix`."""
    modules: Mapping[str, str]
    """A map from jaxrm's modules to HF's under `root`. `layers` names the list of layers."""
    layer_modules: Mapping[str, str]
    """A map from jaxrm's modules to HF's, inside a layer.

    If several modules map to one name, the HF tensor is fused: it holds the rows of each, in the
    order of this map. A key that names a single weight maps to the HF tensor's full name. A `*`
    stands for an expert's index.
    """
    rows: Mapping[str, Callable[[LayerSpec], np.ndarray]] = dataclasses.field(default_factory=dict)
    """For each module whose rows HF orders differently, a function that gives each row's HF index.
    """
    lm_head: str = "lm_head"
    token_head: str = "score"
    """The head's name in the token classifier. In sequence classifiers it is always `score`."""
    conv1d: bool = False
    """Whether kernels are stored as (inputs, outputs), as in GPT-2's `Conv1D`."""
    ignored: str = r"rotary_emb\.inv_freq"
    """A regex for the ends of the names of tensors to skip, such as buffers in old files."""
    convert_tensors: Callable[[dict[str, Tensor]], dict[str, Tensor]] = dict
    """A function that renames or fuses a file's tensors as `transformers` does while loading."""
    per_layer_keys: tuple[str, ...] = ()
    """The keys that the config's `per_layer_config` may hold."""
    legacy_keys: Callable[[Any], dict[str, Any]] = lambda config: {}
    """A function that gives the config keys which earlier `transformers` need in an export."""
    rope_keys: Mapping[str, str] = dataclasses.field(
        default_factory=lambda: {"rope_theta": "rope_theta"}
    )
    """A map from keys of `rope_parameters` to the top-level keys that `transformers` 4 reads.

    It is empty if that version has no RoPE for this family.
    """
    rope_bases: Mapping[str, str] = dataclasses.field(default_factory=dict)
    """If RoPE differs by layer type, a map from each type to its theta's key in `transformers` 4.
    """
    multimodal: Multimodal | None = None
    """The multimodal architecture that has this one as its text model."""
    matches_config: Callable[[Mapping[str, Any]], bool] = lambda raw: False
    """A function that says whether a config with another `model_type` is loaded as this family."""
    pad_row_is_frozen: bool = True
    """Whether `transformers` gives the embedding of `pad_token_id` no gradient."""
    lora_on_experts: bool = True
    """Whether PEFT's `target_modules` can name the routed experts and the router of an MoE layer.
    """
    moe_layout: MoELayout = MoELayout()

    @property
    def layers_path(self) -> str:
        """Return the HF name of the list of layers, such as `model.layers`."""
        return f"{self.root}.{self.modules['layers']}"

    def variant(
        self,
        model_type: str,
        class_prefix: str,
        spec: Callable[[Any], DecoderSpec],
        layer_modules: Mapping[str, str] | None = None,
        **changes: Any,
    ) -> "Family":
        """Return a family like this one, with `changes` and with these extra `layer_modules`."""
        changes.setdefault("multimodal", None)
        changes["layer_modules"] = {**self.layer_modules, **(layer_modules or {})}
        return dataclasses.replace(
            self, model_type=model_type, class_prefix=class_prefix, spec=spec, **changes
        )

    def slices_of(self, hf_module: str) -> list[str]:
        """Return jaxrm's modules for an HF module. There are several if its tensor is fused."""
        in_layer = [module for module, mapped in self.layer_modules.items() if mapped == hf_module]
        return in_layer or [
            module for module, mapped in self.modules.items() if mapped == hf_module
        ]

    def in_layer(self, module: str) -> tuple[int, str]:
        """Return the index of an HF module's layer, and the module's name in `layer_modules`.

        A projection outside the layers trains if layer 0 does, so it counts as part of that layer.
        """
        if not module.startswith(f"{self.layers_path}."):
            return 0, module.removeprefix(f"{self.root}.")
        layer, path = module.removeprefix(f"{self.layers_path}.").split(".", 1)
        return int(layer), re.sub(r"(?<=\bexperts\.)\d+", "*", path)

    def unused(self, spec: DecoderSpec) -> str:
        """Return the regex `ignored`, extended by the K and V weights of KV-sharing layers."""
        patterns = [self.ignored]
        for i, layer in enumerate(spec.layers):
            if layer.kv_source is None:
                continue
            for part in ("k", "v", "k_norm"):
                module = f"{self.layers_path}.{i}.{self.layer_modules[f'attention.{part}']}"
                patterns.append(rf"{re.escape(module)}\.\w+")
        return "|".join(patterns)


def decoder(config: Any, layers: Iterable[LayerSpec], **differences: Any) -> DecoderSpec:
    """Return the spec of a decoder with these layers, and the usual embeddings and final norm."""
    layers = tuple(layers)
    if any(layer.window is not None and layer.window < 1 for layer in layers):
        raise UserError("The model's sliding window must hold at least one token, or be null.")
    return DecoderSpec(
        vocab=config.vocab_size,
        hidden=config.hidden_size,
        layers=layers,
        norm=layers[0].norm,
        tied=config.tie_word_embeddings,
        **context_limit(config) | differences,
    )
