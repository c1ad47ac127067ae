"""Write a model as a folder that stock `transformers` or PEFT loads. It runs on the host alone."""

import logging
import math
import shutil
from pathlib import Path
from typing import Any, Literal

import jax.numpy as jnp
import numpy as np

from jaxrm.errors import UserError
from jaxrm.hf import fingerprints
from jaxrm.hf.config_file import for_both_majors
from jaxrm.hf.definition import ModelDefinition
from jaxrm.hf.multimodal import as_multimodal
from jaxrm.hf.reading import experts
from jaxrm.hf.reading.folder import ModelFolder
from jaxrm.hf.reading.published import OPENRLHF_KEYS, QWEN_CLASSES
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
from jaxrm.storage.copies import place_of
from jaxrm.storage.paths import has_scheme

logger = logging.getLogger(__name__)

Format = Literal["auto", "adapter", "merged", "merged_unquantized", "state_dict"]


def export(
    trained: TrainedModel, folder: Path, dtype: str = "float32", form: Format = "auto"
) -> None:
    """`auto` is an adapter where that can hold the model. A state dict is a file, not a folder."""
    model, tokenizer = trained.model, trained.tokenization.tokenizer
    if model.extension:
        return model.extension.export(trained, folder, jnp.dtype(dtype), form)
    if form == "state_dict":
        return write_value_model(trained, folder, jnp.dtype(dtype))
    reason = why_not_adapter(model)
    if form == "adapter" and reason:
        raise UserError(f"The model can't be written as an adapter: {reason}. Use --format merged.")
    as_adapter = form in ("auto", "adapter") and not reason
    sources = [
        model.base.folder,
        *([model.initial.adapter.folder] if model.initial.adapter else []),
    ]
    local = place_of(folder) if has_scheme(folder) else folder
    if local.resolve() in [source.resolve() for source in sources]:
        raise UserError(f"The model is read from {folder}. Choose another folder to write to.")
    pad, pad_id = None, tokenizer.pad_token_id
    if trained.task != "causal":
        pad, pad_id = choose_pad(trained.tokenization, trained.score_spec.pad_id)

    for warning in critic_warnings(trained, as_adapter):
        logger.warning("%s", warning)
    notes = trained.notes(exact=dtype == "float32" and form != "merged_unquantized")
    if as_adapter:
        notes |= {"quantize": model.config.quantize, "base": fingerprints.of_base(model)}
    with replacing(folder, notes) as draft, trained.checked_afterwards() as trained:
        if as_adapter:
            write_adapter(trained, draft, jnp.dtype(dtype))
        else:
            _write_merged(trained, draft, dtype, pad_id, form == "merged_unquantized")
        write_verifier(trained, draft)
        tokenizer_class = type(tokenizer).__name__ if as_adapter else None
        copy_tokenizer(model.base.tokenizer_folder, draft, pad, tokenizer_class)
        if getattr(tokenizer, "has_processors_template", False) and tokenizer.chat_template:
            (draft / "chat_template.jinja").write_text(tokenizer.chat_template, encoding="utf-8")
        (draft / CARD_FILE).write_text(model_card(trained, as_adapter), encoding="utf-8")


def export_bytes(model: ModelDefinition) -> int:
    """The size of the default export, at most."""
    if model.extension:
        param_specs = [
            param_spec
            for name, param_spec in model.param_specs.items()
            if not name.startswith("decoder.")
        ]
    elif why_not_adapter(model) is None:
        param_specs = [
            param_spec
            for name, param_spec in model.param_specs.items()
            if name.endswith((".a", ".b"))
        ]
    else:
        param_specs = [link.param_spec for link in model.links.values()]
    param_specs += [
        param_spec for name, param_spec in model.param_specs.items() if name.startswith("head.")
    ]
    return 4 * sum(math.prod(param_spec.shape) for param_spec in param_specs)


def _write_merged(
    trained: TrainedModel, folder: Path, dtype: str, pad_id: int, unquantized: bool
) -> None:
    base, task = trained.model.base, trained.task
    family, found = base.family, loading_class(base, task, as_adapter=False)
    config = for_both_majors(base.config, family, dtype)
    own = QWEN_CLASSES[len(trained.score_spec.outputs)] if trained.two_layers else found.name
    config["architectures"] = [own]
    for key in ("auto_map", *OPENRLHF_KEYS):  # A mean and deviation are in the head by now.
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
    # Other classes have a bias whatever the config says, and get zeros, which jaxrm passes over.
    if config.get("token_classification_bias") is False and found.stock:
        tensors = ((name, tensor) for name, tensor in tensors if name != "score.bias")
    if found.multimodal and base.multimodal:
        config = base.multimodal.whole_config(base.raw_config, config)
        tensors = _with_towers(tensors, base)
    write_json(folder / "config.json", config)
    write_shards(folder, tensors, jnp.dtype(dtype))


def _with_towers(tensors: Named, base: ModelFolder) -> Named:
    yield from ((as_multimodal(name, base.family.root), tensor) for name, tensor in tensors)
    yield from base.towers.items()


def _report_drift(trained: TrainedModel) -> None:
    base = trained.model.base
    if base.code_book:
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
    (embed,) = trained.model.links["decoder.embed"].names
    lm_head = trained.task == "causal"
    tensors = trained.backbone_tensors(lm_head=lm_head, unquantized=unquantized)
    for name, tensor in experts.join(tensors, trained.model.base.family, trained.model.spec):
        yield name, _with_rows(tensor, vocab) if name == embed else tensor
    yield from trained.head_tensors()


def _with_rows(table: Tensor, rows: int) -> Tensor:
    """Return `table` with zeros below it, if it has fewer than `rows`."""

    def read(index: Index) -> np.ndarray:
        block = table.read(clip(index, table.shape))
        missing = extent(index)[0] - len(block)
        return np.pad(block, ((0, missing), (0, 0))) if missing else block

    return Tensor((max(rows, table.shape[0]), table.shape[1]), read)
