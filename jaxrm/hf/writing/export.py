"""Export a model as a folder that `transformers` or PEFT loads. This uses no accelerator."""

import logging
import math
import shutil
from pathlib import Path
from typing import Any, Literal

import jax.numpy as jnp
import numpy as np

from jaxrm.errors import UserError
from jaxrm.hf import fingerprints
from jaxrm.hf.config_file import for_transformers_4_and_5
from jaxrm.hf.definition import ModelDefinition
from jaxrm.hf.multimodal import as_multimodal
from jaxrm.hf.reading import moe_tensors
from jaxrm.hf.reading.folder import ModelFolder
from jaxrm.hf.reading.remote_code import OPENRLHF_KEYS, QWEN_CLASSES
from jaxrm.hf.reading.tensors import Tensor
from jaxrm.hf.tokenizer import choose_pad, copy_tokenizer
from jaxrm.hf.trained import Named, TrainedModel
from jaxrm.hf.writing.adapter import why_not_adapter, write_adapter
from jaxrm.hf.writing.card import critic_warnings, model_card
from jaxrm.hf.writing.classes import loading_class
from jaxrm.hf.writing.replacing import CARD_FILE, replacing
from jaxrm.hf.writing.shards import write_shards
from jaxrm.hf.writing.torch_files import write_value_model, write_verifier
from jaxrm.json_files import write_json
from jaxrm.parallel.placement import Index, clip, extent
from jaxrm.storage.copies import cache_path_of
from jaxrm.storage.paths import has_scheme

logger = logging.getLogger(__name__)

Format = Literal["auto", "adapter", "merged", "merged_unquantized", "state_dict"]


def export(
    trained: TrainedModel, folder: Path, dtype: str = "float32", form: Format = "auto"
) -> None:
    """Write `trained` to `folder` in the format `form`, with weights of `dtype`.

    `auto` writes a PEFT adapter if the model can be one, and otherwise a merged model. `state_dict`
    writes a single file at `folder`.
    """
    model = trained.definition
    tokenizer = trained.tokenization.tokenizer
    if model.extension:
        return model.extension.export(trained, folder, jnp.dtype(dtype), form)
    if form == "state_dict":
        return write_value_model(trained, folder, jnp.dtype(dtype))
    reason = why_not_adapter(model)
    if form == "adapter" and reason:
        raise UserError(f"The model can't be written as an adapter: {reason}. Use --format merged.")
    as_adapter = form in ("auto", "adapter") and not reason
    sources = [model.base.folder]
    if model.initial.adapter:
        sources.append(model.initial.adapter.folder)
    local = cache_path_of(folder) if has_scheme(folder) else folder
    if local.resolve() in [source.resolve() for source in sources]:
        raise UserError(f"The model is read from {folder}. Choose another folder to write to.")
    pad, pad_id = None, tokenizer.pad_token_id
    if trained.task != "causal":
        pad, pad_id = choose_pad(trained.tokenization, trained.score_spec.pad_id)

    for warning in critic_warnings(trained, as_adapter):
        logger.warning("%s", warning)
    metadata = trained.metadata(exact=dtype == "float32" and form != "merged_unquantized")
    if as_adapter:
        metadata |= {"quantize": model.config.quantize, "base": fingerprints.of_base(model)}
    with replacing(folder, metadata) as staging, trained.checked_afterwards() as trained:
        if as_adapter:
            write_adapter(trained, staging, jnp.dtype(dtype))
        else:
            _write_merged(trained, staging, dtype, pad_id, form == "merged_unquantized")
        write_verifier(trained, staging)
        # `transformers` corrects some tokenizers' classes by the type in `config.json`. An adapter
        # has none, and the text model of a multimodal one has another.
        names_class = as_adapter or model.base.multimodal
        tokenizer_class = type(tokenizer).__name__ if names_class else None
        copy_tokenizer(model.base.tokenizer_folder, staging, pad, tokenizer_class)
        if getattr(tokenizer, "has_processors_template", False) and tokenizer.chat_template:
            (staging / "chat_template.jinja").write_text(tokenizer.chat_template, encoding="utf-8")
        (staging / CARD_FILE).write_text(model_card(trained, as_adapter), encoding="utf-8")


def export_bytes(model: ModelDefinition) -> int:
    """Return an upper bound on the size of the weights in the default export."""
    specs = model.param_specs.items()
    if model.extension:
        exported = [spec for name, spec in specs if not name.startswith("decoder.")]
    elif why_not_adapter(model) is None:
        exported = [spec for name, spec in specs if name.endswith((".a", ".b"))]
    else:
        exported = [mapping.param_spec for mapping in model.weight_mappings.values()]
    exported += [spec for name, spec in specs if name.startswith("head.")]
    return 4 * sum(math.prod(spec.shape) for spec in exported)


def _write_merged(
    trained: TrainedModel, folder: Path, dtype: str, pad_id: int, unquantized: bool
) -> None:
    """Write the config and the weights of a full model, with any LoRA weights merged in."""
    base, task = trained.definition.base, trained.task
    family = base.family
    model_class = loading_class(base, task, as_adapter=False)
    config = for_transformers_4_and_5(base.config, family, dtype)
    if trained.two_layers:
        config["architectures"] = [QWEN_CLASSES[len(trained.score_spec.outputs)]]
    else:
        config["architectures"] = [model_class.name]
    for key in ("auto_map", *OPENRLHF_KEYS):  # Any mean and std are folded into the head.
        config.pop(key, None)
    if task != "causal":
        config |= _labels(trained.score_spec.outputs) | {"pad_token_id": pad_id}
        config["vocab_size"] = max(config["vocab_size"], pad_id + 1)
        config.pop("token_classification_bias", None)
        if trained.score_spec.is_critic:
            config["token_classification_bias"] = trained.has_bias
            config["value_head_prefix"] = family.token_head  # Where OpenRLHF looks for the head.
    elif (generation := base.folder / "generation_config.json").exists():
        shutil.copyfile(generation, folder / generation.name)
    if unquantized:
        _report_drift(trained)
    tensors = _tensors(trained, config["vocab_size"], unquantized)
    # A class that the card defines always has a bias. It gets zeros, which jaxrm ignores.
    if config.get("token_classification_bias") is False and model_class.stock:
        tensors = ((name, tensor) for name, tensor in tensors if name != "score.bias")
    if model_class.multimodal and base.multimodal:
        config = base.multimodal.multimodal_config(base.raw_config, config)
        tensors = _with_towers(tensors, base)
    write_json(folder / "config.json", config)
    write_shards(folder, tensors, jnp.dtype(dtype))


def _with_towers(tensors: Named, base: ModelFolder) -> Named:
    """Yield the text model's tensors under their multimodal names, and then the towers'."""
    yield from ((as_multimodal(name, base.family.root), tensor) for name, tensor in tensors)
    yield from base.towers.items()


def _report_drift(trained: TrainedModel) -> None:
    """Warn of how far the unquantized weights are from the 4-bit ones used in training."""
    base = trained.definition.base
    if base.quant_type:
        raise UserError(
            f"{base.weights} is stored in four bits, so it has no unquantized weights to merge "
            "into. Export the adapter, then export that with --base ORIGINAL_MODEL."
        )
    if drift := trained.quantization_error():
        logger.warning(
            "The unquantized kernels drift by %.1f%% (in norm) from the four-bit ones that the "
            "model was trained on, so its scores change. Compare the two with `jaxrm eval`.",
            100 * drift,
        )


def _labels(names: tuple[str, ...]) -> dict[str, Any]:
    return {"id2label": dict(enumerate(names)), "label2id": {n: i for i, n in enumerate(names)}}


def _tensors(trained: TrainedModel, vocab: int, unquantized: bool) -> Named:
    """Yield all tensors of a merged text model, with its embeddings padded to `vocab` rows."""
    (embed,) = trained.definition.weight_mappings["decoder.embed"].names
    lm_head = trained.task == "causal"
    tensors = trained.backbone_tensors(lm_head=lm_head, unquantized=unquantized)
    for name, tensor in moe_tensors.join(
        tensors, trained.definition.base.family, trained.definition.spec
    ):
        yield name, _with_rows(tensor, vocab) if name == embed else tensor
    yield from trained.head_tensors()


def _with_rows(table: Tensor, rows: int) -> Tensor:
    """Return `table` padded with rows of zeros, if it has fewer than `rows`."""

    def read(index: Index) -> np.ndarray:
        block = table.read(clip(index, table.shape))
        missing = extent(index)[0] - len(block)
        return np.pad(block, ((0, missing), (0, 0))) if missing else block

    return Tensor((max(rows, table.shape[0]), table.shape[1]), read)
