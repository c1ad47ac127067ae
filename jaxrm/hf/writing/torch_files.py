"""Write the PyTorch state dicts that the value model's and the verifier's scripts load."""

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
"""The LM head's key in `transformers` 5, whatever the family's files call it."""


def write_verifier(trained: TrainedModel, folder: Path) -> None:
    """Write a verifier's head, with its separate gain and bias, to `verifier.pth`."""
    head = trained.definition.head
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

        arrays = {key: trained.read(weight) for weight, key in VERIFIER.head.items()}
        state = {name: torch.tensor(array.astype(np.float32)) for name, array in arrays.items()}
        torch.save(state, folder / VERIFIER_FILE)


def write_value_model(trained: TrainedModel, path: Path, dtype: np.dtype) -> None:
    """Write a model with a head on its logits as the state dict that ReST-MCTS loads."""
    head = trained.definition.head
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
        if trained.definition.spec.tied:
            (embed,) = trained.definition.weight_mappings["decoder.embed"].names
            state[VALUE_MODEL.prefix + _LM_HEAD] = state[VALUE_MODEL.prefix + embed]
        temporary = Path(scratch) / path.name
        torch.save(state, temporary)
        temporary.replace(path)


def _value_model(trained: TrainedModel) -> Named:
    lm_head = f"{trained.definition.base.family.lm_head}.weight"
    for name, tensor in trained.backbone_tensors(lm_head=True):
        yield VALUE_MODEL.prefix + (_LM_HEAD if name == lm_head else name), tensor
    kernel = trained.read("head.kernel")
    has_bias = "head.bias" in trained.definition.param_specs
    bias = trained.read("head.bias") if has_bias else np.zeros(len(kernel))
    yield from zip(VALUE_MODEL.head.values(), map(Tensor.of, (kernel, bias)), strict=True)
