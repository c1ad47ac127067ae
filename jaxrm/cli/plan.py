"""`jaxrm plan` estimates a run's memory on each device, and lists the meshes on which it fits."""

import argparse
import collections
import contextlib
import dataclasses
import functools
import json
import logging
import math
import re
import sys
import threading
import time
from collections.abc import Iterator
from typing import Any

from jax.sharding import Mesh
from jax.stages import Compiled

from jaxrm.cli.arguments import parse_config
from jaxrm.cli.console import plain
from jaxrm.cli.progress import SECONDS_BETWEEN_LINES
from jaxrm.config.run import Config
from jaxrm.errors import UserError
from jaxrm.loading.inheritance import inherit
from jaxrm.nn.attention.backends import BACKENDS
from jaxrm.parallel import collectives, runtime
from jaxrm.parallel.cards import CARDS, HOST
from jaxrm.parallel.sharding import AUTO, MeshShape
from jaxrm.planning import training as memory
from jaxrm.training.plan import MOST_DEVICES, Plan, temporaries, training_mesh

AMPERE = 8.0
"""The compute capability that is assumed for a GPU of which only `--memory` is known."""
PLACES = {
    "forward": "in the forward loop",
    "backward": "in the backward loop",
    "outside": "outside the loops",
}


def main(argv: list[str]) -> None:
    """Run `jaxrm plan` with the arguments `argv`."""
    parser = argparse.ArgumentParser(
        "jaxrm plan",
        usage="jaxrm plan --config FILE_OR_RECIPE [--gpu CARD | --memory SIZE] [--devices N] ...",
        description="Estimate each device's memory, and list the meshes that fit. It needs only "
        "the model's config.json. Without --gpu or --memory, it plans for this machine.",
        epilog="It also takes every flag of `jaxrm train`. It exits with 2 if the run won't fit.",
        allow_abbrev=False,
    )
    parser.add_argument("--devices", type=int, metavar="N", help="the device count over all hosts")
    parser.add_argument(
        "--gpu",
        choices=CARDS,
        type=str.lower,
        help="plan and compile for this kind of GPU; needs a CUDA extra, but no GPU",
    )
    parser.add_argument("--memory", metavar="SIZE", help="the memory of one GPU, such as 80GB")
    parser.add_argument("--json", action="store_true", help="print JSON, with sizes in bytes")
    parser.add_argument(
        "--no-compile",
        dest="compile",
        action="store_false",
        help="estimate from shapes only, without compiling; --gpu then needs no CUDA extra",
    )
    options, rest = parser.parse_known_args(argv)
    config = inherit(parse_config(rest, "jaxrm plan"))[0]
    # Otherwise each mesh that is tried would log its attention backend.
    logging.getLogger("jaxrm").setLevel(logging.WARNING)

    shape, hardware = _target(config, options)
    plan = Plan.make(config, shape, hardware)
    mesh = _mesh_to_compile_on(config, shape, options) if options.compile else None

    def show(lines: list[str]) -> None:
        """Print lines at once. With `--json`, log them to stderr if the compiler will follow."""
        if not options.json:
            print(plain("\n".join(lines)), flush=True)
        elif options.compile:
            _log("\n".join(lines))

    report = _verdict(plan)
    show(_verdict_as_text(report))
    report |= _advice(plan)
    show(_advice_as_text(report))
    if mesh is not None:
        sizes, report["compiled"] = _compile(plan, mesh, options.gpu)
        report["bytes"] |= sizes
    if options.json:
        print(json.dumps(report))
    elif mesh is not None:
        show(_compiled_as_text(report))
    if not plan.fits:
        raise UserError(
            f"The run does not fit: each device needs {_gib(plan.footprint.total)}, and can use "
            f"{_gib(plan.usable)}."
        )


def _target(config: Config, options: argparse.Namespace) -> tuple[MeshShape, runtime.Hardware]:
    """Return the mesh and the hardware to plan for."""
    card = CARDS.get(options.gpu)
    if card is None and options.memory is None:
        if options.devices is not None:
            raise UserError(
                "--devices needs a kind of device too, as in --gpu h100 or --memory 80GB."
            )
        with runtime.taking_most_memory():
            mesh = runtime.start(config.mesh, config.cpu_devices)
        shape, hardware = MeshShape.of(mesh), runtime.Hardware.of(mesh)
    else:
        size = card.memory if card and options.memory is None else _read_size(options.memory)
        allocated = int(size * runtime.memory_share(runtime.TRAINING_SHARE))
        hardware = runtime.Hardware("gpu", allocated, float(card.capability) if card else AMPERE)
        shape = _shape(config, options.devices)
    return training_mesh(config, shape, hardware), hardware


def _mesh_to_compile_on(config: Config, shape: MeshShape, options: argparse.Namespace) -> Mesh:
    if options.gpu:
        runtime.emulate(1)  # Any GPU that this machine has is left alone.
        return shape.build(CARDS[options.gpu].devices(shape.devices))
    return runtime.start(str(shape), shape.devices if options.memory else config.cpu_devices)


def _read_size(size: str) -> float:
    """Parse a size such as `80GB` into bytes. GPU makers say GB and mean GiB."""
    match = re.fullmatch(r"(\d{1,6}(?:\.\d+)?) ?(?:gi?b?)?", size.strip().lower())
    if not match or not float(match[1]):
        raise UserError(f"--memory {size} is not a size in GB, such as 80GB.")
    return float(match[1]) * memory.GIB


def _shape(config: Config, devices: int | None) -> MeshShape:
    """Return the mesh shape for `devices` devices, or for as many as the config implies."""
    if devices is None:
        named = "fsdp=1" if config.mesh == AUTO else config.mesh
        devices = config.cpu_devices or MeshShape.parse(named, None).devices
    if not 1 <= devices <= MOST_DEVICES:
        raise UserError(f"--devices must be from 1 to {MOST_DEVICES}, not {devices}.")
    if config.mesh == AUTO:
        return MeshShape.spreading(devices, HOST)[0]
    return MeshShape.parse(config.mesh, devices)


def _log(text: str) -> None:
    print(plain(text), file=sys.stderr, flush=True)


@contextlib.contextmanager
def _announced(task: str) -> Iterator[None]:
    """Log the elapsed time of `task` regularly, as the compiler reports no progress."""
    done = threading.Event()
    start = time.monotonic()

    def tick() -> None:
        while not done.wait(SECONDS_BETWEEN_LINES):
            _log(f"{task}: {time.monotonic() - start:.0f} s so far.")

    _log(f"{task}. --no-compile skips this.")
    threading.Thread(target=tick, daemon=True).start()
    try:
        yield
    finally:
        done.set()


def _compile(plan: Plan, mesh: Mesh, card: str | None) -> tuple[dict[str, int], Any]:
    """Compile the step. Return its temporary memory and, for a `card`, its collectives."""
    compilable = plan.without_cudnn() if card else plan
    target = card or mesh.devices.flat[0].platform
    with _announced(f"Compiling the step for the {target.upper()}"):
        program = compilable.lower(mesh).compile()
    reported = temporaries(program)
    sizes = {"compiled": reported, "compiled_corrected": plan.corrected(reported, mesh)}
    return sizes, _schedule(card, program, plan, compilable) if card else None


def _schedule(target: str, program: Compiled, plan: Plan, compiled_plan: Plan) -> dict[str, Any]:
    """Describe a compiled step: its memory, and the collectives that overlap no matmul.

    `compiled_plan` differs from `plan` if that uses cuDNN, which can't compile without a GPU.
    """
    all_collectives = collectives.collectives(program.as_text() or "")
    exposed: collections.Counter[tuple[str, str, int]] = collections.Counter()
    for op in all_collectives:
        if not op.overlapped:
            exposed[op.kind, op.place, op.bytes] += op.runs
    return {
        "target": target,
        "temporaries": temporaries(program),
        "attention": compiled_plan.attention,
        "stands_in_for": plan.attention if plan.attention != compiled_plan.attention else None,
        "collectives": sum(op.runs for op in all_collectives),
        "collective_bytes": sum(op.runs * op.bytes for op in all_collectives),
        "exposed_collectives": [
            {"kind": kind, "place": place, "bytes": size, "runs": runs}
            for (kind, place, size), runs in exposed.items()
        ],
    }


def _verdict(plan: Plan) -> dict[str, Any]:
    """Return the part of the report that says what a device holds, and whether that fits."""
    return {
        "model": plan.definition.base.name,
        "trainable_weights": sum(
            math.prod(spec.shape) for spec in plan.definition.trainable.values()
        ),
        "dtype": plan.execution.dtype.name,
        "matmul": plan.config.model.matmul,
        "devices": plan.mesh.devices,
        **_outline(plan),
        "bytes": dataclasses.asdict(plan.footprint)
        | {
            "total": plan.footprint.total,
            "usable": plan.usable,
            "compiled": None,
            "compiled_corrected": None,
            "checkpoint": memory.checkpoint_bytes(plan.definition, plan.optimizer_state),
        },
        "estimates": ["activations", "total", "compiled", "compiled_corrected"],
        "compiled": None,
        "fits": plan.fits,
    }


def _advice(plan: Plan) -> dict[str, Any]:
    """Return the meshes that fit and, if the plan does not, the flags that would make it fit."""
    meshes = plan.meshes_that_fit(plan.mesh.devices)
    alternatives = []
    if not plan.fits:
        if larger := plan.with_more_devices():
            alternatives.append((f"--devices {larger.mesh.devices} --mesh {larger.mesh}", larger))
        for changes, other in plan.with_fewer_weights():
            flags = " ".join(f"--{name} {value}" for name, value in changes.items())
            alternatives.append((flags, other))
    return {
        "meshes": [_outline(other) for other in meshes],
        "alternatives": [{"flags": flags} | _outline(other) for flags, other in alternatives],
    }


def _outline(plan: Plan) -> dict[str, Any]:
    """Return the settings and the total memory by which plans are compared."""
    return {
        "mesh": str(plan.mesh),
        "micro_batch_tokens": plan.shape.tokens,
        "remat": plan.execution.remat,
        "unrolled": plan.execution.unrolled,
        "bytes": {"total": plan.footprint.total},
    }


def _row(report: dict[str, Any], label: str, key: str, note: str = "") -> str:
    kind = "estimate" if key in report["estimates"] else "exact"
    return f"  {label:<22}{_gib(report['bytes'][key]):>12}  {kind}{note}"


def _layers(outline: dict[str, Any]) -> str:
    remat = f"remat {outline['remat']}"
    return f"{remat}, unrolled" if outline["unrolled"] else remat


def _verdict_as_text(report: dict[str, Any]) -> list[str]:
    sizes = report["bytes"]
    row = functools.partial(_row, report)
    return [
        f"{report['model']}: {report['trainable_weights'] / 1e6:,.1f}M trainable parameters, "
        f"computed in {report['dtype']}{' with FP8' if report['matmul'] == 'fp8' else ''}.",
        f"On the mesh {report['mesh']}, each device holds:",
        row("weights", "weights"),
        row("gradient accumulator", "accumulator"),
        row("optimizer state", "moments"),
        row(
            "activations",
            "activations",
            f", for {report['micro_batch_tokens']:,} tokens with {_layers(report)}",
        ),
        row("total", "total"),
        f"It {'fits' if report['fits'] else 'does not fit'}: a device can use "
        f"{_gib(sizes['usable'])}. A checkpoint takes {_gib(sizes['checkpoint'])} on disk.",
    ]


def _advice_as_text(report: dict[str, Any]) -> list[str]:
    def choice(label: str, other: dict[str, Any]) -> str:
        tokens = f"{other['micro_batch_tokens']:,} tokens, {_layers(other)}"
        return f"  {label:<44}{_gib(other['bytes']['total']):>12}  {tokens}"

    devices = "1 device" if report["devices"] == 1 else f"{report['devices']} devices"
    lines = ["", f"Meshes of {devices} that fit:{'' if report['meshes'] else ' none.'}"]
    lines += [choice(other["mesh"], other) for other in report["meshes"]]
    if report["alternatives"]:
        lines += ["", "Each of these would fit:"]
        lines += [choice(other["flags"], other) for other in report["alternatives"]]
    return lines


def _compiled_as_text(report: dict[str, Any]) -> list[str]:
    sizes = report["bytes"]
    row = functools.partial(_row, report)
    lines = ["", "Activation memory of the compiled step:", row("as reported", "compiled")]
    if sizes["compiled_corrected"] != sizes["compiled"]:
        lines.append(row("corrected", "compiled_corrected", ", without the CPU-only buffers"))
    if report["compiled"]:
        lines += _schedule_as_text(report["compiled"])
    return lines


def _schedule_as_text(compiled: dict[str, Any]) -> list[str]:
    lines = ["", f"The step compiles for the {compiled['target'].upper()}."]
    if compiled["stands_in_for"]:
        title = BACKENDS[compiled["attention"]].title
        lines.append(f"cuDNN can't compile without a device, so attention here is {title}.")
    if not compiled["collectives"]:
        return lines
    exposed = compiled["exposed_collectives"]
    exposed_count = sum(op["runs"] for op in exposed)
    exposed_bytes = sum(op["runs"] * op["bytes"] for op in exposed)
    lines.append(
        f"A micro-batch runs {compiled['collectives']} collectives "
        f"({_gib(compiled['collective_bytes'])}). Of these, {exposed_count} "
        f"({_gib(exposed_bytes)}) overlap no matmul{':' if exposed else '.'}"
    )
    for op in exposed:
        size = f"{op['bytes'] / 2**20:.2f} MiB"
        lines.append(f"  {op['runs']:>4} x {op['kind']:<15}{size:>12}  {PLACES[op['place']]}")
    return lines


def _gib(size: int) -> str:
    return f"{size / memory.GIB:.2f} GiB"
