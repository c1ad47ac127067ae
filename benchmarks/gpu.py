"""Time one stage in jaxrm and in its peers, on one GPU with 80 GB and with no network.

    python benchmarks/gpu.py steps        # whole steps, against TRL and compiled PyTorch
    python benchmarks/gpu.py moe --tiny   # the same script at a size for a CPU
    python benchmarks/gpu.py judge --model FOLDER   # a real model at full size, also on a CPU

All sides load the same random weights and take the same inputs, each in a process of its own. A
peer's line has jaxrm's lead over it, and the status is 1 if their results disagree.
"""

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax.numpy as jnp
from gpu_suite import cases
from gpu_suite.child import in_child
from gpu_suite.figures import Figures, compared, show
from gpu_suite.workloads import Workload

from jaxrm.doctor.inputs import save_model


class Stage(NamedTuple):
    sides: tuple[str, ...]
    """The functions of `gpu_suite` to run. jaxrm's is first, and may leave inputs for the rest."""
    model: Any = None
    task: str = "SequenceClassification"


STAGES = {
    "steps": Stage(
        ("ours.steps", "compiled.steps", "peer.trl_tuned", "peer.trl_defaults"), cases.LLAMA_1B
    ),
    "critic": Stage(("ours.critic", "compiled.critic"), cases.LLAMA_1B),
    **{
        name: Stage(("ours.micro_batch", "ours.scanned", "compiled.micro_batch"), case.model)
        for name, case in cases.CASES.items()
    },
    "judge": Stage(
        (
            *(f"judging.{side}" for side in ("in_python", "as_command", "served", "training")),
            *(f"judging_peer.{side}" for side in ("separate", "with_kv_cache", "training")),
        ),
        cases.LLAMA_1B,
        "CausalLM",
    ),
    "first_step": Stage(("ours.first_step", "peer.trl_first_step"), cases.LLAMA_8B),
    "serve": Stage(("ours.serve", "ours.forward_pass", "compiled.serve"), cases.LLAMA_8B),
    "generate": Stage(("ours.generate", "peer.generate"), cases.LLAMA_8B, "CausalLM"),
    "attention": Stage(("ours.attention", "compiled.attention")),
}
"""The stages by name. Those with the same model are adjacent, so that it is written only once."""


def saved_model(config: Any, task: str, folder: Path) -> Path:
    """Write a model into `folder` unless it is there. It replaces the one written before."""
    name = f"{type(config).__name__.removesuffix('Config')}For{task}"
    settings = config.to_dict() | {"architectures": [name], "pad_token_id": 0, "eos_token_id": 1}
    settings |= {"id2label": {"0": "score"}, "label2id": {"score": 0}}
    model = folder / f"random-model-{zlib.crc32(json.dumps(settings).encode())}"
    if not model.exists():
        for earlier in folder.glob("random-model-*"):
            shutil.rmtree(earlier)
        save_model(draft := folder / "random-model-draft", settings, jnp.dtype(jnp.bfloat16))
        draft.rename(model)
    return model


def measurements(sides: tuple[str, ...], work: Workload) -> Iterator[Figures]:
    """Run the sides one after the other, and skip the peers if jaxrm's side fails."""
    ours, *peers = sides
    for found in in_child(ours, work):
        yield found
        if found["side"] == ours:
            peers = []
    for peer in peers:
        yield from in_child(peer, work)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stage", choices=STAGES)
    parser.add_argument("--tiny", action="store_true", help="sizes for a CPU")
    parser.add_argument("--models", type=Path, help="a folder that keeps the last model")
    parser.add_argument("--model", type=Path, help="for `judge`, the folder of a real causal LM")
    args = parser.parse_args()
    if args.model and args.stage != "judge":
        parser.error("--model is only for the stage judge.")
    # JAX must not start in this process, where it would hold the card.
    query = "import jax; print(jax.devices()[0].device_kind)"
    device = subprocess.check_output([sys.executable, "-c", query], text=True).strip()
    if device == "cpu" and not (args.tiny or args.model):
        sys.exit("JAX finds no GPU. --tiny runs on a CPU.")
    stage, failed = STAGES[args.stage], False
    with tempfile.TemporaryDirectory() as scratch:
        model, vocab_size = str(args.model or ""), 0
        if not model and (config := stage.model):
            config = cases.shrunk(config) if args.tiny else config
            model = str(saved_model(config, stage.task, args.models or Path(scratch)))
            vocab_size = config.vocab_size
        work = Workload(args.stage, model, scratch, args.tiny, vocab_size)
        for line in compared(measurements(stage.sides, work)):
            show(line | {"device": device})
            failed |= "failed" in line
    sys.exit(failed)


if __name__ == "__main__":
    main()
