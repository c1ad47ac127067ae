"""`jaxrm plan`"""

import argparse
import collections
import dataclasses
import json
import logging
import math
import re
from typing import Any

from jax.sharding import Mesh

from jaxrm.cli.arguments import parse_config
from jaxrm.cli.console import plain
from jaxrm.config.run import Config
from jaxrm.errors import UserError
from jaxrm.parallel import collectives, runtime
from jaxrm.parallel.cards import CARDS, HOST
from jaxrm.parallel.sharding import AUTO, MeshShape
from jaxrm.training import memory
from jaxrm.training.plan import MOST_DEVICES, Plan, temporaries, training_mesh, with_room

AMPERE = 8.0
PLACES = {
    "forward": "in the forward loop",
    "backward": "in the backward loop",
    "outside": "outside the loops",
}


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(
        "jaxrm plan",
        usage="jaxrm plan --config FILE_OR_RECIPE [--gpu CARD | --memory SIZE] [--devices N] ...",
        description="Say what each device would hold, and which meshes fit. It needs only the "
        "model's config.json. Without --gpu or --memory, it plans for this machine's devices.",
        epilog="Every flag of `jaxrm train` is taken too. The status is 2 if the run won't fit.",
        allow_abbrev=False,
    )
    parser.add_argument("--devices", type=int, metavar="N", help="how many, over all hosts")
    parser.add_argument(
        "--gpu",
        choices=CARDS,
        type=str.lower,
        help="plan for this card's memory, and compile for it; needs a CUDA extra, and no GPU",
    )
    parser.add_argument("--memory", metavar="SIZE", help="of one GPU, as in 80GB")
    parser.add_argument("--json", action="store_true", help="print one object, with sizes in bytes")
    options, rest = parser.parse_known_args(argv)
    config = parse_config(rest, "jaxrm plan")
    # Or each mesh that is tried would announce its choice of attention.
    logging.getLogger("jaxrm").setLevel(logging.WARNING)

    mesh, hardware = _target(config, options)
    plan = Plan.make(config, MeshShape.of(mesh), hardware)
    report = _report(plan, mesh, options.gpu)
    print(json.dumps(report) if options.json else plain(_as_text(report)))
    if not plan.fits:
        raise UserError(
            f"The run does not fit: each device needs {_gib(plan.footprint.total)}, and can use "
            f"{_gib(plan.usable)}."
        )


def _target(config: Config, options: argparse.Namespace) -> tuple[Mesh, runtime.Hardware]:
    """The mesh to compile on, and the device to plan for."""
    card = CARDS.get(options.gpu)
    if card is None and options.memory is None:
        if options.devices is not None:
            raise UserError(
                "--devices needs a kind of device too, as in --gpu h100 or --memory 80GB."
            )
        with runtime.taking_most_memory():
            mesh = runtime.start(config.mesh, config.cpu_devices)
        return with_room(config, mesh), runtime.Hardware.of(mesh)

    size = card.memory if card and options.memory is None else _read_size(options.memory)
    taken = int(size * runtime.memory_share(runtime.TRAINING_SHARE))
    hardware = runtime.Hardware("gpu", taken, float(card.capability) if card else AMPERE)
    shape = training_mesh(config, _shape(config, options.devices), hardware)
    if card is None:
        return runtime.start(str(shape), shape.devices), hardware
    runtime.emulate(1)  # Any GPU that this machine has is left alone.
    return shape.build(card.devices(shape.devices)), hardware


def _read_size(size: str) -> float:
    """Makers say GB and mean GiB."""
    found = re.fullmatch(r"(\d{1,6}(?:\.\d+)?) ?(?:gi?b?)?", size.strip().lower())
    if not found or not float(found[1]):
        raise UserError(f"--memory {size} is not a size in GB, such as 80GB.")
    return float(found[1]) * memory.GIB


def _shape(config: Config, devices: int | None) -> MeshShape:
    if devices is None:
        named = "fsdp=1" if config.mesh == AUTO else config.mesh
        devices = config.cpu_devices or MeshShape.parse(named, None).devices
    if not 1 <= devices <= MOST_DEVICES:
        raise UserError(f"--devices must be from 1 to {MOST_DEVICES}, not {devices}.")
    if config.mesh == AUTO:
        return MeshShape.spreading(devices, HOST)[0]
    return MeshShape.parse(config.mesh, devices)


def _compile_for(target: str, plan: Plan, mesh: Mesh) -> dict[str, Any]:
    """What the card's own compiler makes of the step."""
    stand_in = plan.without_cudnn()
    program = stand_in.lower(mesh).compile()
    found = collectives.collectives(program.as_text() or "")
    exposed: collections.Counter[tuple[str, str, int]] = collections.Counter()
    for one in found:
        if not one.overlapped:
            exposed[one.kind, one.place, one.bytes] += one.runs
    return {
        "target": target,
        "temporaries": temporaries(program),
        "attention": stand_in.attention,
        "stands_in_for": plan.attention if plan.attention != stand_in.attention else None,
        "collectives": sum(one.runs for one in found),
        "collective_bytes": sum(one.runs * one.bytes for one in found),
        "exposed_collectives": [
            {"kind": kind, "place": place, "bytes": size, "runs": runs}
            for (kind, place, size), runs in exposed.items()
        ],
    }


def _report(plan: Plan, mesh: Mesh, target: str | None) -> dict[str, Any]:
    compiled = _compile_for(target, plan, mesh) if target else None
    if compiled:
        reported = corrected = compiled["temporaries"]
    else:
        reported, corrected = plan.compiled_temporaries(mesh)
    alternatives = []
    if not plan.fits:
        if larger := plan.with_more_devices():
            alternatives.append((f"--devices {larger.mesh.devices} --mesh {larger.mesh}", larger))
        for changes, other in plan.with_fewer_weights():
            alternatives.append((" ".join(f"--{k} {v}" for k, v in changes.items()), other))
    return {
        "model": plan.model.base.name,
        "trainable_weights": sum(math.prod(slot.shape) for slot in plan.model.trainable.values()),
        "dtype": plan.execution.dtype.name,
        "devices": plan.mesh.devices,
        **_outline(plan),
        "bytes": dataclasses.asdict(plan.footprint)
        | {
            "total": plan.footprint.total,
            "usable": plan.usable,
            "compiled": reported,
            "compiled_corrected": corrected,
            "checkpoint": memory.checkpoint_bytes(plan.model, plan.config.optim),
        },
        "estimates": ["activations", "total", "compiled", "compiled_corrected"],
        "compiled": compiled,
        "fits": plan.fits,
        "meshes": [_outline(other) for other in plan.meshes_that_fit(plan.mesh.devices)],
        "alternatives": [{"flags": flags} | _outline(other) for flags, other in alternatives],
    }


def _outline(plan: Plan) -> dict[str, Any]:
    return {
        "mesh": str(plan.mesh),
        "micro_batch_tokens": plan.shape.tokens,
        "remat": plan.execution.remat,
        "bytes": {"total": plan.footprint.total},
    }


def _as_text(report: dict[str, Any]) -> str:
    sizes = report["bytes"]

    def row(label: str, key: str, note: str = "") -> str:
        kind = "estimate" if key in report["estimates"] else "exact"
        return f"  {label:<22}{_gib(sizes[key]):>12}  {kind}{note}"

    def choice(label: str, other: dict[str, Any]) -> str:
        tokens = f"{other['micro_batch_tokens']:,} tokens, remat {other['remat']}"
        return f"  {label:<38}{_gib(other['bytes']['total']):>12}  {tokens}"

    lines = [
        f"{report['model']}: {report['trainable_weights'] / 1e6:,.1f}M weights train, computed in "
        f"{report['dtype']}.",
        f"On the mesh {report['mesh']}, each device holds:",
        row("weights", "weights"),
        row("gradient accumulator", "accumulator"),
        row("moments", "moments"),
        row(
            "activations",
            "activations",
            f", for {report['micro_batch_tokens']:,} tokens with remat {report['remat']}",
        ),
        row("total", "total"),
        f"It {'fits' if report['fits'] else 'does not fit'}: a device can use "
        f"{_gib(sizes['usable'])}. A checkpoint takes {_gib(sizes['checkpoint'])} on disk.",
        "",
        "Activations, by the compiled step:",
        row("as reported", "compiled"),
    ]
    if sizes["compiled_corrected"] != sizes["compiled"]:
        lines.append(row("corrected", "compiled_corrected", ", less what a CPU's compiler adds"))
    if report["compiled"]:
        lines += _schedule_as_text(report["compiled"])
    devices = f"{report['devices']} device{'s' * (report['devices'] > 1)}"
    lines += ["", f"Meshes of {devices} that fit:{'' if report['meshes'] else ' none.'}"]
    lines += [choice(other["mesh"], other) for other in report["meshes"]]
    if report["alternatives"]:
        lines += ["", "Each of these would fit:"]
        lines += [choice(other["flags"], other) for other in report["alternatives"]]
    return "\n".join(lines)


def _schedule_as_text(compiled: dict[str, Any]) -> list[str]:
    lines = ["", f"The step compiles for the {compiled['target'].upper()}."]
    if compiled["stands_in_for"]:
        path = "The Pallas kernel" if compiled["attention"] == "pallas" else "Portable attention"
        lines.append(f"{path} stands in for cuDNN, which can't compile without a device.")
    if not compiled["collectives"]:
        return lines
    exposed = compiled["exposed_collectives"]
    lines.append(
        f"Of a micro-batch's {compiled['collectives']} collectives, no matrix product overlaps "
        f"{sum(one['runs'] for one in exposed)}, with "
        f"{_gib(sum(one['runs'] * one['bytes'] for one in exposed))} of their "
        f"{_gib(compiled['collective_bytes'])}{':' if exposed else '.'}"
    )
    for one in exposed:
        size = f"{one['bytes'] / 2**20:.2f} MiB"
        lines.append(f"  {one['runs']:>4} x {one['kind']:<15}{size:>12}  {PLACES[one['place']]}")
    return lines


def _gib(size: int) -> str:
    return f"{size / memory.GIB:.2f} GiB"
