"""Calculate what jaxrm's own programs would take on an H100. No GPU is used, and nothing is timed.

    python benchmarks/roofline.py                   # all cases; about 6 minutes of compiling
    python benchmarks/roofline.py experts --top 20  # with the sources that cost most
    python benchmarks/roofline.py --json --hlo DIR  # keep the programs' texts, and use those kept

It needs JAX's CUDA plugin and tokamax: pip install 'jaxrm[cuda12]' on Python 3.12.
`hlo_cost.py` has the rates. A step is one micro-batch's gradient, without the optimizer.
"""

import argparse
import collections
import dataclasses
import json
import sys
import tempfile
from pathlib import Path
from typing import Any

import jax
import transformers
from hlo_cost import Charge, Program
from jax.sharding import NamedSharding

import jaxrm
from jaxrm.forest.rows import BatchShape
from jaxrm.models.forward import ROWS, ShardedForward
from jaxrm.nn.weight import slots_of
from jaxrm.parallel import runtime
from jaxrm.parallel.cards import CARDS
from jaxrm.parallel.sharding import MeshShape
from jaxrm.sampling.programs import PER_DEVICE, Groups, cache_shapes, compile_decode
from jaxrm.sampling.settings import Sampling
from jaxrm.training.plan import Plan

CARD = CARDS["h100"]
HARDWARE = runtime.Hardware("gpu", int(CARD.memory * runtime.TRAINING_SHARE), CARD.capability)

LLAMA_1B = transformers.LlamaConfig(
    vocab_size=128256,
    hidden_size=2048,
    intermediate_size=8192,
    num_hidden_layers=16,
    num_attention_heads=32,
    num_key_value_heads=8,
    tie_word_embeddings=True,
)
MISTRAL_7B = transformers.MistralConfig(vocab_size=32001)
QWEN3_30B = transformers.Qwen3MoeConfig(num_hidden_layers=48, head_dim=128, norm_topk_prob=True)
QWEN3_5_9B = transformers.Qwen3_5Config()
QUARTER_OF_9B = transformers.Qwen3_5Config(text_config={"num_hidden_layers": 8})


@dataclasses.dataclass(frozen=True)
class Case:
    model: Any
    rows: int
    length: int
    """Of a row; in decoding, of its prompt."""
    mesh: MeshShape = dataclasses.field(default_factory=MeshShape)
    changes: dict[str, Any] = dataclasses.field(default_factory=dict)
    """To the recipe `rm_llama`."""
    keys: int = 1024
    """How many keys attention is charged for, for the mean query."""
    turns: int = 0
    """Of a loop whose length is data."""
    only_cublas: bool = False
    """Otherwise XLA writes products in Triton, which takes longer to compile."""
    decodes: bool = False
    times: int = 1
    """The cost is multiplied by this."""


LONG_ROW: dict[str, Any] = {
    "rows": 1,
    "length": 16384,
    "mesh": MeshShape(fsdp=8),
    "changes": {"data.max_length": 16384},
    "keys": 8192,
    "turns": 1,  # Of the delta rule's loop over twigs, which serves up to 32 texts.
    "only_cublas": True,
}
CASES = {
    "dense_1b": Case(LLAMA_1B, 16, 1024, changes={"data.max_length": 1024}),
    "dense_7b": Case(
        MISTRAL_7B, 8, 1024, MeshShape(fsdp=8), {"data.max_length": 1024}, only_cublas=True
    ),
    # Without tokamax, an even routing takes 14 turns of the portable loop.
    "experts": Case(QWEN3_30B, 3, 4096, MeshShape(fsdp=8), {"model.tune": "lora"}, turns=14),
    # Four times a quarter of the layers, so that there is room to keep their projections.
    "delta_net": Case(QUARTER_OF_9B, **LONG_ROW, times=4),
    # All of them, as `plan` fits them: the projections are computed again for the backward pass.
    "delta_net_whole": Case(QWEN3_5_9B, **LONG_ROW),
    "decode_experts": Case(
        QWEN3_30B, 16, 512, changes={"objective.name": "causal_lm"}, decodes=True
    ),
}


def compiled_text(case: Case) -> str:
    mesh = case.mesh.build(CARD.devices(case.mesh.devices))
    with tempfile.TemporaryDirectory() as folder:
        case.model.save_pretrained(folder)
        config = jaxrm.load_config("rm_llama").override({"model.name": folder, **case.changes})
        plan = Plan.make(config, case.mesh, HARDWARE).without_cudnn()
        if case.decodes:
            model = plan.model.for_inference(plan.execution.dtype, tp=1)
            forward = ShardedForward(model.network, mesh, plan.execution, [])
            with jax.default_device(mesh.devices.flat[0]):  # As in `Plan.lower`.
                lowered = lower_decode(forward, case.rows, case.length)
        else:
            plan = dataclasses.replace(plan, shape=BatchShape(case.rows, case.length))
            lowered = plan.lower(mesh)
    options = {"xla_gpu_enable_triton_gemm": False} if case.only_cublas else None
    return lowered.compile(options).as_text()


def lower_decode(forward: ShardedForward, rows: int, length: int) -> jax.stages.Lowered:
    """For one sample of each of so many prompts."""

    def array(dtype: Any, *shape: int, spec: Any = ROWS) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(shape, dtype, sharding=NamedSharding(forward.mesh, spec))

    weights = {
        name: slot.abstract(forward.mesh) for name, slot in slots_of(forward.network).items()
    }
    cache = cache_shapes(forward, rows, length)
    cache = jax.tree.map(lambda like: array(like.dtype, *like.shape, spec=PER_DEVICE), cache)
    groups = Groups(
        cached=array("int32", rows),
        rest=array("int32", rows, 1),
        limits=array("int32", rows, 1),
        keys=array("uint32", rows, 1, 2),
        stop_states=array("int32", rows),
        side_inputs=None,
    )
    decode = compile_decode(forward, Sampling(temperature=0.7), [2], with_logprobs=False, room=64)
    return decode.lower(weights, groups, cache, None, None)


def charges(case: Case, text: str) -> list[Charge]:
    config = case.model.get_text_config()
    head_dim = config.head_dim or config.hidden_size // config.num_attention_heads
    pairs = case.rows * case.length * case.keys
    program = Program(text, case.turns, 4 * config.num_attention_heads * head_dim * pairs)
    return (program.one_turn() if case.decodes else program.whole()) * case.times


def seconds_by(field: str, found: list[Charge]) -> collections.Counter[str]:
    totals: collections.Counter[str] = collections.Counter()
    for charge in found:
        totals[getattr(charge, field)] += charge.seconds
    return totals


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(CASES))
    parser.add_argument("--json", action="store_true", help='Print {case: {"seconds": ...}}.')
    parser.add_argument("--top", type=int, default=0, help="List so many costly sources.")
    parser.add_argument("--hlo", type=Path, help="A folder for the programs' texts.")
    arguments = parser.parse_args()
    if unknown := set(arguments.cases) - set(CASES):
        parser.error(f"There is no case {min(unknown)}. These are: {', '.join(CASES)}.")
    runtime.emulate(1)
    jax.config.update("jax_enable_compilation_cache", False)

    report, out = {}, sys.stderr if arguments.json else sys.stdout
    for name in arguments.cases or CASES:
        kept = arguments.hlo and arguments.hlo / f"{name}.hlo"
        text = kept.read_text() if kept and kept.exists() else compiled_text(CASES[name])
        if kept:
            kept.parent.mkdir(parents=True, exist_ok=True)
            kept.write_text(text)
        found = charges(CASES[name], text)
        kinds = seconds_by("kind", found)
        kernels = sum(charge.runs for charge in found if charge.kind != "host")
        report[name] = {"seconds": kinds.total(), "of_which": kinds, "kernels": kernels}
        parts = ", ".join(f"{kind} {1e3 * seconds:.1f}" for kind, seconds in kinds.most_common())
        print(f"{name}: {1e3 * kinds.total():.1f} ms ({parts}), {kernels:,.0f} kernels", file=out)
        for source, seconds in seconds_by("source", found).most_common(arguments.top):
            print(f"  {1e3 * seconds:7.1f} ms  {source}", file=out)
    if arguments.json:
        print(json.dumps(report))


if __name__ == "__main__":
    main()
