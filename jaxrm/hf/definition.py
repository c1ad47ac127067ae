"""Join a pretrained backbone and a head into a network, and say where its weights come from."""

import dataclasses
import functools
import hashlib
import logging
import math
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from jaxrm.data.tokenization.labels import verdict_ids
from jaxrm.errors import UserError
from jaxrm.hf.adapters import lora, stacked
from jaxrm.hf.adapters.peft import LoraWeights
from jaxrm.hf.extension import extension_of
from jaxrm.hf.reading import four_bit
from jaxrm.hf.reading.folder import ModelFolder, Task
from jaxrm.hf.reading.heads import new_head, table_rows
from jaxrm.hf.reading.initial import InitialWeights, dense_mappings
from jaxrm.hf.reading.tensors import Tensor
from jaxrm.hf.weight_mapping import WeightMapping
from jaxrm.models.config import ModelConfig
from jaxrm.models.decoder import Decoder
from jaxrm.models.heads import Head, HeadSpec
from jaxrm.models.network import Network
from jaxrm.nn.linear import fp8
from jaxrm.nn.weight import WeightFactory, param_specs_of
from jaxrm.parallel.placement import Reader, place_all
from jaxrm.parallel.sharding import ParamSpec

logger = logging.getLogger(__name__)

_ROUTER_TRAINING = {"output_router_logits": "a balancing loss", "router_jitter_noise": "that noise"}
"""The MoE settings that only change training, and that jaxrm does not obey."""


class ModelDefinition:
    """Says which weights a model has, and which train. Making one reads and allocates none.

    `outputs` is the width of the head, or all of its spec, or None for no head. `logits` asks for
    the LM's own.
    """

    def __init__(
        self,
        base: ModelFolder,
        config: ModelConfig,
        *,
        outputs: int | HeadSpec | None,
        logits: bool,
        dtype: np.dtype,
        tp: int = 1,
        training: bool = True,
        initial: InitialWeights | None = None,
    ) -> None:
        self.base, self.config, self.spec, self.logits = base, config, base.spec, logits
        self.dtype = dtype
        self.spec.check_tp(tp)
        self.extension = extension_of(config, self.spec)
        of_lm = dataclasses.replace(config, warm_start="") if self.extension else config
        self.initial = initial or InitialWeights(base, of_lm)
        self.head = self._head_spec(outputs) if isinstance(outputs, int) else outputs
        self.quant_type = self._quant_type()
        """The 4-bit type of the frozen layers' kernels, or empty if they are dense."""
        lowest = self._frozen_layers()
        with_logits = logits or (self.head is not None and self.head.kind == "vocabulary")
        self.weight_mappings = dense_mappings(base, lowest, with_logits)
        """The decoder's names in `transformers`, as if it had dense kernels and no LoRA weights."""
        make, frozen = self._factories(dtype, training)
        decoder = Decoder(
            make, self.spec, tp=tp, frozen_layers=lowest, with_logits=with_logits, frozen=frozen
        )
        head = Head(self.head, self.spec.hidden, self.spec.vocab) if self.head else None
        beside = {e.name: e.module(training, tp) for e in [self.extension] if e}
        self.network = Network(decoder, head, **beside)
        self.param_specs = param_specs_of(self.network)
        self.trainable = {
            name: param_spec
            for name, param_spec in self.param_specs.items()
            if param_spec.trainable
        }
        self.frozen = {
            name: param_spec
            for name, param_spec in self.param_specs.items()
            if not param_spec.trainable
        }
        if training and not self.trainable:
            raise UserError(
                "Nothing would train: this objective has no head, and --model.tune and "
                "--model.freeze_layers leave no other weight."
            )

    def for_inference(self, dtype: np.dtype, tp: int, **changes: Any) -> "ModelDefinition":
        """Return the same weights under the same names, with the decoder's held in `dtype`.

        `changes` are to the settings of how it computes, such as `attention`.
        """
        return self._again(dtype, tp, training=False, **changes)

    def for_training(self, dtype: np.dtype, tp: int) -> "ModelDefinition":
        """Return the same weights under the same names, with the frozen ones held in `dtype`."""
        return self._again(dtype, tp, training=True)

    def _again(self, dtype: np.dtype, tp: int, training: bool, **changes: Any) -> "ModelDefinition":
        return ModelDefinition(
            self.base,
            dataclasses.replace(self.config, **changes),
            outputs=self.head,
            logits=self.logits,
            dtype=dtype,
            tp=tp,
            training=training,
            initial=self.initial,
        )

    def place(
        self, param_specs: Mapping[str, ParamSpec], readers: Mapping[str, Reader], mesh: Mesh
    ) -> dict[str, jax.Array]:
        """Read some of its weights onto the devices, which quantize those that are held in FP8."""
        return place_all(param_specs, readers, mesh, fp8.conversions(param_specs, self.dtype))

    def task(self, per_token: bool) -> Task:
        """Return the task of its export. Only a stock token classifier can have a bias."""
        if (head := self.head) is None:
            return "causal"
        return "token" if per_token or head.bias or head.kind == "verifier" else "sequence"

    @property
    def can_judge(self) -> bool:
        """Whether it is a causal LM with its LM head, whose rows can answer questions."""
        return self.head is None and not self.extension and (self.logits or self.spec.tied)

    @property
    def replaces_head(self) -> bool:
        """Whether its files have a head with other outputs, which is left out."""
        stored = self.initial.head
        return bool(stored and self.head and len(stored.labels) != self.head.outputs)

    @property
    def trained_layers(self) -> int:
        """How many layers the backward pass runs through."""
        only_head = self.config.tune == "head" and not self.extension
        return 0 if only_head else len(self.spec.layers) - self._frozen_layers()

    @property
    def flops_per_token(self) -> float:
        """The FLOPs of the layers' matmuls in a step, without attention and without recomputation.

        A matrix costs 2 for each entry, 2 more if the backward pass runs through it, and 2 more
        for its own gradient. Of the experts, only those that a token chooses count.
        """
        total = 0
        kernels = {
            n: link.param_spec for n, link in self.weight_mappings.items() if n.endswith(".kernel")
        }
        factors = {
            n: param_spec for n, param_spec in self.param_specs.items() if n.endswith((".a", ".b"))
        }
        for name, param_spec in (kernels | factors).items():
            passed = self.trained_layers > 0 and name.startswith("decoder.layers.")
            entries = math.prod(param_spec.shape)
            if "experts" in param_spec.axes and (experts := self.spec.moe):
                entries = entries // experts.count * experts.chosen
            total += 2 * entries * (1 + passed + (name in self.trainable))
        return total

    def frozen_fingerprint(self) -> str:
        """Return a hash of some rows of each frozen weight, or nothing if all weights train."""
        if not self.frozen:
            return ""
        digest = hashlib.sha256()
        for name, link in sorted(self.weight_mappings.items()):
            for theirs in link.names if name not in self.trainable else ():
                digest.update(self.original_tensors[theirs].sample().tobytes())
        for module, factors in sorted(self.initial.factors.items()):
            digest.update(f"{module} {factors.scale}".encode())
            digest.update(factors.a.sample().tobytes() + factors.b.sample().tobytes())
        return digest.hexdigest()

    def log_warnings(self) -> None:
        """Say where a setting has less effect than its name suggests."""
        config, adapter = self.config, self.initial.adapter
        if config.quantize != "none" and not any(n.endswith(".codes") for n in self.param_specs):
            logger.warning("Every layer trains, so --model.quantize has nothing to quantize.")
        if stored := self.base.float_format:
            held = "NF4" if self.quant_type else "a wider type, which takes more memory"
            logger.info("%s is stored in %s. It is held in %s.", self.base.weights, stored, held)
        if self.extension and not config.use_prefix:
            logger.warning("--model.use_prefix is false: this is the plain LM, and nothing learns.")
        notes, has_head = self.initial.metadata, self.initial.head is not None
        is_verdict = notes.get("score", {}).get("ending") == "reply_start"
        if config.verdict_tokens and has_head and not is_verdict:
            logger.warning("The model keeps its head, so no head starts from the verdict's tokens.")
        elif config.verdict_tokens and self.head and not has_head and self.spec.logit_cap:
            logger.warning("The head starts as the verdict would be without the cap on logits.")
        if self.replaces_head:
            logger.warning("The model's head has one output, so the attributes get a new head.")
        if adapter and config.tune == "all":
            logger.warning(
                "The adapter is merged into the layers that train. To train only the adapter, "
                "pass --model.tune lora."
            )
        if adapter and self._continues:
            logger.info("Continuing %s, with its own ranks, alpha and targets.", adapter.name)
            adapter.log_dropout()
        for key, what in _ROUTER_TRAINING.items():
            if self.spec.moe and getattr(self.base.config, key, None):
                logger.warning(
                    "The model's config sets %s, but jaxrm trains without %s.", key, what
                )
        if notes.get("quantize", "none") != "none" and not self.quant_type:
            logger.warning("%s was trained with --model.quantize nf4.", self.base.name)

    def _frozen_layers(self) -> int:
        asked, layers = self.config.freeze_layers, len(self.spec.layers)
        if asked > layers:
            raise UserError(f"--model.freeze_layers is {asked:g}, but the model has {layers}.")
        frozen = int(asked * layers + 1e-9 if asked < 1 else asked)
        if not self._continues:
            return frozen
        adapted = (self.base.family.in_layer(module)[0] for module in self.initial.factors)
        return max(frozen, min(adapted, default=0))

    def _quant_type(self) -> str:
        base, asked = self.base, "" if self.config.quantize == "none" else self.config.quantize
        if not base.quant_type or self.initial.replaces_backbone:
            return asked
        if asked not in ("", base.quant_type):
            raise UserError(
                f"{base.weights} is stored in {base.quant_type}. Drop --model.quantize."
            )
        # Where the file leaves some kernels dense, only dense stacks can hold it exactly.
        skips = any(skip in m for skip in base.unquantized for m in self.initial.projections)
        # `transformers` 5 leaves experts dense, and its config doesn't say so.
        return asked if skips or self.spec.moe else base.quant_type

    @property
    def _continues(self) -> bool:
        return self.config.tune == "lora" and self.config.adapter_mode == "continue"

    def _lora_factors(self, seed: int) -> Mapping[str, LoraWeights]:
        """Return the LoRA weights that train, as they start."""
        config, family = self.config, self.base.family
        if config.tune != "lora":
            return {}
        if self.initial.adapter and self._continues:
            return self.initial.factors
        shapes = self.initial.projections
        if not family.lora_on_experts:
            routed = stacked.routed_modules(family, self.spec)
            shapes = {module: shape for module, shape in shapes.items() if module not in routed}
        in_layer = list(dict.fromkeys(family.in_layer(module)[1] for module in shapes))
        targets = lora.choose_targets(in_layer, config.lora_targets)
        return {
            module: lora.new_weights(module, shape, config.lora_rank, config.lora_alpha, seed)
            for module, shape in shapes.items()
            if family.in_layer(module)[1] in targets
        }

    def _factories(self, dtype: np.dtype, training: bool) -> tuple[WeightFactory, WeightFactory]:
        """Return the factory of the upper layers and the model's ends, and the frozen layers'."""
        lowest, family = self._frozen_layers(), self.base.family
        lower, upper = range(lowest), range(lowest, len(self.spec.layers))

        def ranks(factors: Mapping[str, LoraWeights], layers: range) -> dict[str, int]:
            largest: dict[str, int] = {}
            for module, term in factors.items():
                layer, path = family.in_layer(module)
                for ours in family.slices_of(path) if layer in layers else ():
                    largest[ours] = max(largest.get(ours, 0), term.rank)
            return largest

        loaded = self.initial.factors
        first = {ours: family.slices_of(theirs)[0] for ours, theirs in family.layer_modules.items()}
        frozen = WeightFactory(
            False,
            dtype,
            quant_type=self.quant_type,
            fp8=self.config.matmul == "fp8",
            adapter_ranks=ranks(loaded, lower),
            first_slices=first,
        )
        if self.config.tune == "all":
            return WeightFactory(training, dtype, fp8=frozen.fp8), frozen
        make = dataclasses.replace(
            frozen,
            adapter_ranks={} if self._continues else ranks(loaded, upper),
            lora_ranks=ranks(self._lora_factors(0), upper),
            lora_trains=training,
        )
        return make, frozen

    @functools.cached_property
    def _verdict_ids(self) -> list[int]:
        words = self.config.verdict_tokens
        return verdict_ids(self.base.tokenizer, words, "--model.verdict_tokens") if words else []

    def _head_spec(self, outputs: int) -> HeadSpec:
        config, stored = self.config, self.initial.head
        if self._verdict_ids and outputs > 1:
            raise UserError(f"A verdict is one score, and the data has {outputs} labels.")
        if stored is None or len(stored.labels) == 1 < outputs:  # Attributes, from one reward.
            head = HeadSpec(config.head, outputs, config.head_bias, config.head_dropout)
        elif len(stored.labels) == outputs:
            bias, two_layers = "head.bias" in stored.names, "head.inner_kernel" in stored.names
            head = HeadSpec(stored.kind, outputs, bias, config.head_dropout, two_layers)
        else:
            raise UserError(
                f"{stored.source} is a classifier with {len(stored.labels)} outputs, "
                f"but this objective and data need {outputs}."
            )
        if head.kind == "vocabulary" and self.spec.logit_cap is not None:
            raise UserError(
                f"{self.base.name} caps its logits, so a head on them could not be exported. "
                "Use --model.head hidden."
            )
        return head

    @functools.cached_property
    def original_tensors(self) -> dict[str, Tensor]:
        """The backbone as its files hold it, checked strictly."""
        wanted = {
            name: link.hf_shape for link in self.weight_mappings.values() for name in link.names
        }
        tensors = self.initial.backbone(wanted)
        if self.spec.tied and (self.logits or (self.head and self.head.kind == "vocabulary")):
            self.initial.check_tie(tensors)
        return tensors

    def four_bit_parts(self, link: WeightMapping) -> dict[str, four_bit.Parts]:
        tensors = self.original_tensors
        return {
            name: four_bit.kernel_parts(tensors[name], link.transposed, self.quant_type)
            for name in link.names
        }

    def initial_readers(self, seed: int = 0) -> dict[str, Reader]:
        """Return a reader of every weight as it is before training: pretrained, or from `seed`."""
        readers = {}
        for name, link in self.weight_mappings.items():
            if name in self.param_specs:
                readers[name] = link.reader(self._dense_tensors(name, link))
            else:
                readers[f"{name}.codes"], readers[f"{name}.scales"] = four_bit.kernel_readers(
                    link, self.four_bit_parts(link), self.param_specs[f"{name}.scales"]
                )
        terms = {"adapter": self.initial.factors, "lora": self._lora_factors(seed)}
        for term, factors in terms.items():
            readers |= lora.adapter_readers(term, factors, self.weight_mappings, self.param_specs)
        if self.extension:
            readers |= self.extension.initial_readers(self.param_specs, seed)
        if self.head is None:
            return readers
        if self.initial.head and not self.replaces_head:
            return readers | self.initial.head.readers(self.param_specs)
        readers |= new_head(self.param_specs, self.config.head_init, seed, self._output_table)
        if self._verdict_ids:
            readers["head.kernel"] = self._verdict_kernel().__getitem__
        return readers

    def _verdict_kernel(self) -> np.ndarray:
        """Return a head that gives the logit of the verdict's second token less its first's."""
        if self.config.head == "vocabulary":
            rows = np.equal.outer(self._verdict_ids, np.arange(self.spec.vocab)).astype(float)
        else:
            rows = table_rows(self._output_table(), self._verdict_ids) * self.spec.logit_scale
        return rows[1:] - rows[:1]

    def _dense_tensors(self, name: str, link: WeightMapping) -> dict[str, Tensor]:
        """Return a kernel's tensors. Where the kernel itself trains, an adapter is merged in."""
        tensors = {theirs: self.original_tensors[theirs] for theirs in link.names}
        if (
            self.config.tune == "all"
            and f"{name.removesuffix('.kernel')}.adapter.b" not in self.param_specs
        ):
            for module, factors in self.initial.factors.items():
                if (theirs := f"{module}.weight") in tensors:
                    tensors[theirs] = factors.added_to(tensors[theirs], link.transposed)
        return tensors

    def _output_table(self) -> Tensor:
        name = f"{self.base.family.lm_head}.weight"
        if self.spec.tied:
            (name,) = self.weight_mappings["decoder.embed"].names
        shape = (self.spec.vocab, self.spec.hidden)
        return self.original_tensors.get(name) or self.initial.lm_head(shape)
