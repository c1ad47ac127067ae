"""The `--model.*` settings."""

import dataclasses
from pathlib import Path
from typing import Literal

from jaxrm.errors import UserError
from jaxrm.models.heads import HeadKind
from jaxrm.nn.attention import AttentionChoice
from jaxrm.sections import Amount, Count, Positive, Section, Share
from jaxrm.storage.paths import with_home

PATHS = ("name", "adapter", "warm_start", "encoder")
Matmul = Literal["default", "fp8"]


@dataclasses.dataclass(frozen=True)
class ModelConfig(Section):
    """The model to start from, its head, and which of its weights train."""

    name: str = ""
    """A model or an adapter: a hub id or a folder. One that has no head gets a new one."""
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    """The compute type. `auto` is bfloat16 on accelerators that have it, else float32."""
    matmul: Matmul = "default"
    """With `fp8`, the layers' large GEMMs take FP8 operands, and their frozen weights are held in
    FP8. That changes scores by more than rounding. By default they use the compute type."""
    head: HeadKind = "hidden"
    """What a new head reads: the hidden state, the vocabulary logits, or a rescaled state."""
    head_bias: bool = False
    """Whether a new head has a bias."""
    head_init: Literal["zero", "normal", "mean_embedding"] = "zero"
    """How a new head starts. `normal` has a deviation of 0.02, as in `transformers`."""
    verdict_tokens: tuple[str, ...] = ()
    """Two words, such as No Yes. A new head starts as the logit of the second minus that of the
    first, and is read where the model's reply would start. The objective judge takes them as its
    labels for no and yes."""
    verdict_prompt: str = ""
    """The question that a verdict answers, after each record. With none, the record is that. It may
    name columns, as {reference}. With {criterion}, it is asked for each criterion of a rubric."""
    head_dropout: Share = 0.0
    """Dropout on the head's input, in training."""
    tune: Literal["all", "lora", "head"] = "all"
    """Which weights train. The head always does."""
    lora_rank: Count = 16
    """The rank of new LoRA weights."""
    lora_alpha: Positive = 32
    """Their product is scaled by alpha / rank."""
    lora_targets: tuple[str, ...] = ()
    """The projections that get them, by Hugging Face names such as q_proj. By default, all."""
    quantize: Literal["none", "nf4"] = "none"
    """How the projections of frozen layers are held."""
    adapter: str = ""
    """A PEFT LoRA adapter to start from: a hub id or a folder."""
    adapter_mode: Literal["continue", "frozen"] = "continue"
    """With `tune=lora`: train the adapter itself, or keep it in the base and train a new one."""
    warm_start: str = ""
    """A torch state dict or a value-head file. Its head, and its backbone if any, are used.
    With `encoder`: an earlier export, or a safetensors file with any of its weights."""
    freeze_layers: Amount = 0
    """Freeze the embeddings and this many bottom layers; a value below 1 is a share of them."""
    attention: AttentionChoice = "auto"
    """On NVIDIA GPUs `auto` uses the Mosaic kernel on Hopper and the Pallas kernel on others.
    `mosaic` or `pallas` always uses that kernel, which a CPU interprets. With `mosaic` it
    interprets the kernels of delta nets too, and with `portable` no layer takes a kernel."""
    encoder: str = ""
    """A BERT or RoBERTa that turns a record's document into vectors for the frozen LM."""
    use_prefix: bool = True
    """With `encoder`: false leaves out every vector, which gives the plain LM."""
    document_vectors: Count = 32
    """How many vectors a document becomes."""
    document_layers: tuple[int, ...] = (0,)
    """The layers of the LM that attend to them, counted from 0."""
    learned_vectors: Count = 20
    """Each other layer attends to this many vectors of its own."""

    def __post_init__(self) -> None:
        super().__post_init__()
        for key in PATHS:
            object.__setattr__(self, key, with_home(getattr(self, key)))
        if self.head == "vocabulary" and self.head_init == "mean_embedding":
            raise UserError("--model.head_init mean_embedding needs a head on the hidden state.")
        if self.encoder and (self.tune != "head" or self.freeze_layers):
            raise UserError(
                "--model.encoder trains beside a frozen LM. Set --model.tune head, and leave "
                "--model.freeze_layers at 0."
            )
        if self.freeze_layers > 1 and self.freeze_layers % 1:
            raise UserError(
                "--model.freeze_layers must be a whole number or a share below 1, "
                f"not {self.freeze_layers}."
            )

    def with_absolute_paths(self) -> "ModelConfig":
        """Return a copy whose local paths hold in any working directory."""
        named = {key: getattr(self, key) for key in PATHS}
        local = {k: str(Path(v).resolve()) for k, v in named.items() if v and Path(v).exists()}
        return dataclasses.replace(self, **local)  # type: ignore[arg-type]
