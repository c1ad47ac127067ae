"""Write the torch files that the PyTorch scripts of the value model and the verifier load."""

import logging
import tempfile
from pathlib import Path

import numpy as np

from jaxrm.errors import UserError
from jaxrm.hf.reading.heads import VERIFIER_FILE
from jaxrm.hf.reading.state_dicts import VALUE_MODEL, VERIFIER
from jaxrm.hf.reading.tensors import Tensor, has_torch, require_torch
from jaxrm.hf.trained import Named, TrainedModel
from jaxrm.hf.writing.shards import write_shards
from jaxrm.storage import buckets, files
from jaxrm.storage.paths import has_scheme

logger = logging.getLogger(__name__)

_LM_HEAD = "lm_head.weight"
"""In a model of `transformers` 5, also where the family's files call it something else."""


def write_verifier(trained: TrainedModel, folder: Path) -> None:
    """The head before it was folded, if it is a verifier's."""
    head = trained.model.head
    if head is None or head.kind != "verifier":
        return
    if head.bias:
        logger.warning("%s has no place for --model.head_bias, and is left out.", VERIFIER_FILE)
    elif not has_torch():
        logger.warning(
            "Writing %s needs PyTorch. To get it, install jaxrm's `torch` extra and run "
            "`jaxrm export` on the run's folder.",
            VERIFIER_FILE,
        )
    else:
        import torch

        arrays = {theirs: trained.read(ours) for ours, theirs in VERIFIER.head.items()}
        state = {name: torch.tensor(a.astype(np.float32)) for name, a in arrays.items()}
        torch.save(state, folder / VERIFIER_FILE)


def write_value_model(trained: TrainedModel, path: Path, dtype: np.dtype) -> None:
    head = trained.model.head
    if head is None or head.kind != "vocabulary":
        raise UserError(
            "The value model's state dict has a head on the vocabulary logits. Export it from "
            "the folder of a run with --model.head vocabulary."
        )
    if files.exists(path):
        raise UserError(f"{path} exists. Remove it, or choose another --output.")
    require_torch(f"Writing {path}")
    if has_scheme(path):
        with buckets.staging() as staging:
            write_value_model(trained, staging / path.name, dtype)
            return buckets.upload(staging, path.parent, [path.name])
    import safetensors.torch
    import torch

    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=f".{path.name}.") as scratch:
        # torch.save wants every tensor at once, so they are mapped from disk.
        with trained.checked_afterwards() as unchecked:
            write_shards(Path(scratch), _value_model(unchecked), dtype)
        shards = map(safetensors.torch.load_file, sorted(Path(scratch).glob("*.safetensors")))
        state = {name: tensor for shard in shards for name, tensor in shard.items()}
        if trained.model.spec.tied:
            (embed,) = trained.model.links["decoder.embed"].names
            state[VALUE_MODEL.prefix + _LM_HEAD] = state[VALUE_MODEL.prefix + embed]
        torch.save(state, draft := Path(scratch) / path.name)
        draft.replace(path)


def _value_model(trained: TrainedModel) -> Named:
    lm_head = f"{trained.model.base.family.lm_head}.weight"
    for name, tensor in trained.backbone_tensors(lm_head=True):
        yield VALUE_MODEL.prefix + (_LM_HEAD if name == lm_head else name), tensor
    kernel = trained.read("head.kernel")
    has_bias = "head.bias" in trained.model.param_specs
    bias = trained.read("head.bias") if has_bias else np.zeros(len(kernel))
    yield from zip(VALUE_MODEL.head.values(), map(Tensor.of, (kernel, bias)), strict=True)
