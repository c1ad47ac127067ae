"""Run jaxrm's side of each stage, with the settings that jaxrm would choose for a user."""

import concurrent.futures
import contextlib
import functools
import http.client
import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh
from local_runs.processes import free_port

import jaxrm
from gpu_suite import cases, workloads
from gpu_suite.child import failure
from gpu_suite.figures import Figures, timed
from gpu_suite.workloads import Group, Workload
from jaxrm.doctor.inputs import text
from jaxrm.nn.attention import Requirements, tree_attention
from jaxrm.nn.attention.backends import BACKENDS
from jaxrm.parallel import runtime
from jaxrm.parallel.placement import zeros
from jaxrm.training.job import TrainingJob


def micro_batch(work: Workload) -> Iterator[Figures]:
    """Time a case's gradient or its scores, and leave its texts for the peer."""
    case = cases.sized(cases.CASES[work.stage], work.tiny)
    lowered, found = _time_case(case, work)
    lora = lowered.plan.config.model.tune == "lora"
    work.leave(
        {
            "texts": [text.ids.tolist() for pair in lowered.pairs for text in pair.texts],
            "tokens": case.tokens,
            "lora_rank": lowered.plan.config.model.lora_rank if lora else 0,
            "forward_only": case.forward_only,
        }
    )
    yield {"side": "jaxrm", "what": work.stage} | found


def scanned(work: Workload) -> Iterator[Figures]:
    """Time a case's gradient as a run that is too short to unroll its layers computes it."""
    case = cases.sized(cases.CASES[work.stage], work.tiny)
    if not case.forward_only:
        _, found = _time_case(case, work, unrolled=False)
        yield {"side": "jaxrm, scanned", "what": work.stage} | found


def _time_case(case: cases.Case, work: Workload, **execution: Any) -> tuple[cases.Lowered, Figures]:
    mesh = _start()
    lowered = cases.lower(case, mesh, runtime.Hardware.of(mesh), folder=work.model, **execution)
    model, forward, program = lowered.model, lowered.stepper.forward, lowered.program.compile()
    readers, batch = model.initial_readers(), forward.send(lowered.batch)
    trained, frozen = (
        model.place(slots, readers, mesh) for slots in (model.trainable, model.frozen)
    )
    if case.forward_only:
        objective = lowered.stepper.objective
        places = forward.pack([objective.readouts(pair) for pair in lowered.pairs]).places
        scores = np.asarray(program(trained | frozen, batch).scores)
        results = {"scores": [scores[p.row, p.reads].item() for _, p in sorted(places.items())]}
        seconds = timed(lambda: jax.block_until_ready(program(trained | frozen, batch)))
    else:
        totals = zeros(lowered.stepper.abstract_totals())

        def accumulate() -> None:
            nonlocal totals
            totals, _ = jax.block_until_ready(
                program(totals, trained, frozen, batch, np.float32(1))
            )

        accumulate()
        results = {
            "head_gradient": np.ravel(totals["head.kernel"]).tolist(),
            "grad_norm": float(jax.jit(optax.tree.norm)(totals)),
            "trained_weights": sum(array.size for array in trained.values()),
        }
        seconds = timed(accumulate)
    return lowered, {
        "seconds": seconds,
        "tokens": int(np.count_nonzero(lowered.batch.texts)),
        "results": results,
        "shape": lowered.plan.shape,
        "matmul": model.config.matmul,
        "execution": str(lowered.plan.execution),
    }


def steps(work: Workload) -> Iterator[Figures]:
    """Train for two epochs, and time the second."""
    _, lines = _train(work, 2 * workloads.STEPS, {})
    second = lines[workloads.STEPS :]
    yield {
        "side": "jaxrm",
        "what": "steps",
        "seconds": [statistics.mean(line["seconds"] for line in second)],
        "work": work.batch_size,
        "unit": "pairs",
        "tokens": statistics.mean(line["tokens"] for line in second),
        "results": {name: lines[0][name] for name in ("loss", "grad_norm")},
        "mfu": statistics.median(line["utilization"] for line in second),
        "row_fill": statistics.mean(line["row_fill"] for line in second),
    }


def first_step(work: Workload) -> Iterator[Figures]:
    """Time `jaxrm train` with LoRA and empty caches, from its start until it logs a step."""
    seconds, lines = _train(work, workloads.STEPS // 2, cases.LORA)
    yield {
        "side": "jaxrm",
        "what": "first step",
        "seconds": [seconds],
        "results": {"loss": lines[0]["loss"]},
        "seconds_of_next_steps": [line["seconds"] for line in lines[1:]],
    }


def _train(work: Workload, count: int, changes: dict[str, Any]) -> tuple[float, list[Figures]]:
    """Return the seconds until the first step, and the metrics of `count` steps.

    The run is killed before it saves. The first epoch's batches are left for the peers.
    """
    data, metrics = Path(work.scratch, "pairs.jsonl"), Path(work.scratch, "run", "metrics.jsonl")
    with data.open("w") as file:
        for prompt, (chosen, rejected) in work.pairs():
            pair = {"prompt": text(prompt), "chosen": text(chosen), "rejected": text(rejected)}
            print(json.dumps(pair), file=file)
    settings = changes | {
        "model.name": work.model,
        "model.dtype": "bfloat16",
        "data.train": str(data),
        "data.max_length": workloads.MAX_LENGTH,
        "data.terminator": "none",
        "data.cache_dir": work.scratch,
        "train.batch_size": work.batch_size,
        "train.epochs": 3,
        "optim.lr": workloads.LR,
        "output": str(metrics.parent),
    }

    def lines() -> list[Figures]:
        whole = metrics.read_text().split("\n")[:-1] if metrics.exists() else []
        return [line for line in map(json.loads, whole) if "loss" in line]

    flags = [f"--{name}={value}" for name, value in settings.items()]
    with command(work, "train", "--config", "rm_llama", *flags) as wait_until:
        seconds = wait_until(lines)
        wait_until(lambda: len(lines()) >= count)
    job = TrainingJob(jaxrm.load_config("rm_llama").override(settings), _start())
    batches = ([item.example for item in job.items(step)] for step in range(workloads.STEPS))
    work.leave([[[text.ids.tolist() for text in pair.texts] for pair in b] for b in batches])
    return seconds, lines()[:count]


@contextlib.contextmanager
def command(work: Workload, *arguments: str) -> Iterator[Callable[[Callable[[], Any]], float]]:
    """Run `jaxrm` with empty caches, and yield a function that times the wait for a condition."""
    env = os.environ | {"XDG_CACHE_HOME": f"{work.scratch}/cache"}
    env.pop("JAX_COMPILATION_CACHE_DIR", None)
    start = time.perf_counter()
    process = subprocess.Popen([sys.executable, "-m", "jaxrm", *arguments], env=env, stdout=2)

    def wait_until(condition: Callable[[], Any]) -> float:
        while True:
            status = process.poll()
            with contextlib.suppress(ConnectionError):
                if condition():
                    return time.perf_counter() - start
            if status is not None:
                raise RuntimeError(f"jaxrm {arguments[0]} ended with status {status}")
            time.sleep(0.1)

    try:
        yield wait_until
    finally:
        process.kill()
        process.wait()


def serve(work: Workload) -> Iterator[Figures]:
    """Load `jaxrm serve` over the loopback."""
    port = free_port()

    def ask(method: str, path: str, body: str | None = None) -> dict[str, Any]:
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
            connection.request(method, path, body, {"Content-Type": "application/json"})
            return json.load(connection.getresponse())

    def score(body: str) -> tuple[float, list[float]]:
        start, reply = time.perf_counter(), ask("POST", "/score", body)
        if "error" in reply:
            raise RuntimeError(reply["error"])
        return time.perf_counter() - start, reply["scores"]

    with command(work, "serve", work.model, f"--port={port}") as wait_until:
        ready = wait_until(lambda: ask("GET", "/health")["status"] == "ready")
        yield {"side": "jaxrm", "what": "until ready", "seconds": [ready]}
        for name, clients, groups in work.requests():
            bodies = [json.dumps(_record(group)) for group in groups]
            start = time.perf_counter()
            with concurrent.futures.ThreadPoolExecutor(clients) as pool:
                waits, scores = zip(*pool.map(score, bodies), strict=True)
            each = (time.perf_counter() - start) / len(groups)
            yield {
                "side": "jaxrm",
                "what": name,
                "seconds": waits if clients == 1 else [each],
                "work": groups[0].distinct_tokens,
                "unit": "distinct_tokens",
                "results": {"scores": np.ravel(scores[: len(groups) // 4]).tolist()},
            }


def _record(group: Group) -> dict[str, Any]:
    return {"prompt": text(group.prompt), "responses": list(map(text, group.responses))}


def forward_pass(work: Workload) -> Iterator[Figures]:
    """Time the served model on a full micro-batch that is already on the device."""
    case = cases.sized(cases.Case(cases.LLAMA_8B, forward_only=True), work.tiny)
    _, found = _time_case(case, work)
    rate = {"seconds": found["seconds"], "work": found["tokens"], "unit": "distinct_tokens"}
    for name, clients, _ in work.requests():
        if clients > 1:
            yield {"side": "jaxrm's forward pass alone", "what": name} | rate


def critic(work: Workload) -> Iterator[Figures]:
    """Time `Critic.values` and `Critic.update` on the same rollouts, whose returns are all 1."""
    model, groups = jaxrm.Critic(work.model, lr=workloads.LR), work.rollouts()
    rollouts = [
        {"prompt_ids": np.array(prompt), "response_ids": np.array(r), "returns": np.ones(len(r))}
        for prompt, responses in groups
        for r in responses
    ]
    values, metrics = np.concatenate(model.values(rollouts)), model.update(rollouts)
    for what, action, results in (
        ("values", model.values, {"scores": values.tolist()}),
        ("update", model.update, {name: metrics[name] for name in ("loss", "grad_norm")}),
    ):
        yield {
            "side": "jaxrm",
            "what": what,
            "seconds": timed(functools.partial(action, rollouts), repeats=3, warm_ups=1),
            "tokens": metrics["tokens"],
            "results": results,
        }


def generate(work: Workload) -> Iterator[Figures]:
    """Time samples of new prompts, after others have compiled the shapes.

    One more sample is left for the peer, which computes its log-probabilities again.
    """
    generator = jaxrm.Generator(work.model)
    options = {"max_new_tokens": work.new_tokens, "temperature": 1.0, "top_p": workloads.TOP_P}

    def draw(prompts: list[workloads.Ids], each: int, **more: Any) -> list[dict[str, Any]]:
        texts, at_once = list(map(text, prompts)), each * len(prompts)
        return generator.generate(texts, n=each, batch_size=at_once, ids=True, **options, **more)

    _, (prompt,), each = next(work.prompts(seed=0))
    (checked,) = draw([prompt], each, logprobs=True)
    work.leave([prompt, checked["ids"][0]])
    for (_, others, _), (name, prompts, each) in zip(work.prompts(1), work.prompts(2), strict=True):
        draw(others, each)
        start, lines = time.perf_counter(), draw(prompts, each)
        yield {
            "side": "jaxrm",
            "what": name,
            "seconds": [time.perf_counter() - start],
            "work": sum(len(ids) for line in lines for ids in line["ids"]),
            "unit": "new_tokens",
            "results": {"logprobs": checked["logprobs"][0]},
        }


def attention(work: Workload) -> Iterator[Figures]:
    """Time both passes with the backend that jaxrm chooses for a long row, then with the others."""
    mesh = _start()
    hardware = runtime.Hardware.of(mesh)
    default = cases.lower(
        cases.sized(cases.CASES["long"], work.tiny), mesh, hardware
    ).plan.attention
    others = [path for path in BACKENDS if path not in (default, "cudnn")]  # Its rows are short.
    for name, row, arrays in work.attention_inputs():
        trees = [jnp.asarray(x[None]) for x in row]
        arrays = [jnp.asarray(x, jnp.bfloat16) for x in arrays]
        requirements = Requirements(arrays[0].shape[-1])
        yield _time_attention(default, trees, arrays) | {"side": f"jaxrm ({default})", "what": name}
        for path in others:
            if reason := BACKENDS[path].unsupported_reason(hardware, arrays[0].dtype, requirements):
                yield {"side": path, "what": name, "skipped": reason}
                continue
            try:
                yield _time_attention(path, trees, arrays) | {"side": path, "what": name}
            except Exception as error:
                yield failure(path, error) | {"what": name}
        if hardware.platform == "gpu" and name.startswith("one pair"):
            try:
                yield _time_causal_row(arrays) | {"side": "cuDNN, a plain causal row", "what": name}
            except Exception as error:
                yield failure("cuDNN", error) | {"what": name}


def _time_causal_row(arrays: list[jax.Array]) -> Figures:
    """Time cuDNN where it needs no mask. That is 3% more work than the pair, with other results."""
    attend = functools.partial(jax.nn.dot_product_attention, is_causal=True, implementation="cudnn")
    both_passes = jax.jit(lambda arrays: jax.vjp(attend, *arrays[:3])[1](arrays[3]))
    return {"seconds": timed(lambda: jax.block_until_ready(both_passes(arrays)))}


def _time_attention(path: Any, trees: list[jax.Array], arrays: list[jax.Array]) -> Figures:
    @jax.jit
    def both_passes(trees: list[jax.Array], arrays: list[jax.Array]) -> list[jax.Array]:
        def attend(*qkv: jax.Array) -> jax.Array:
            scale = qkv[0].shape[-1] ** -0.5
            return tree_attention(
                *qkv, *trees, scale=scale, window=None, soft_cap=None, backend=path
            )

        out, pull_back = jax.vjp(attend, *arrays[:3])
        return [out, *pull_back(arrays[3])]

    results = [np.asarray(x, np.float32) for x in both_passes(trees, arrays)]
    seconds = timed(lambda: jax.block_until_ready(both_passes(trees, arrays)))
    return {"seconds": seconds, "results": workloads.samples(results)}


def _start() -> Mesh:
    with runtime.taking_most_memory():
        return runtime.start("auto", None)
