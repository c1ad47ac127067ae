"""`jaxrm export`"""

import dataclasses
from pathlib import Path
from typing import Any, Literal

import tyro

from jaxrm.checkpoints.opening import find_checkpoint, is_run_or_checkpoint
from jaxrm.checkpoints.run_folder import RunFolder
from jaxrm.cli.arguments import parse_options
from jaxrm.errors import UserError
from jaxrm.hf.trained import TrainedModel
from jaxrm.hf.writing.export import Format, export
from jaxrm.inference.engine import InferenceEngine
from jaxrm.inference.loading import open_trained
from jaxrm.inference.normalizing import normalized
from jaxrm.inference.options import Quantize
from jaxrm.storage.paths import locate


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    """Write a model as a folder that stock transformers or PEFT loads. It needs no accelerator."""

    run: tyro.conf.Positional[str]
    """A run folder or a checkpoint; or an adapter, a model or a state dict to convert."""
    output: str | None = None
    """Where to write. By default in the run: export/ for its best model, or a name that says what
    differs, as in export-merged/ or export-step-40/; or state_dict.pt."""
    format: Format = "auto"
    """`auto` is an adapter after LoRA, and else merged. `merged_unquantized` merges into the
    weights from before NF4, which changes the scores. `state_dict` is the value model's file."""
    step: int | None = None
    """Which checkpoint. By default the best, or the latest if nothing was validated."""
    dtype: Literal["float32", "bfloat16", "float16"] = "float32"
    """The type of the stored weights. Only float32 keeps them exactly."""
    base: str | None = None
    """The model that a state dict belongs to, or where an adapter's base is now."""
    quantize: Quantize | None = None
    """How the base was held when an adapter from elsewhere was trained."""
    normalize: str | None = None
    """Records on which the export's scores get a mean of 0 and a deviation of 1."""
    weights: str | None = None
    """With --normalize: first join the outputs into one, as in helpfulness=1,verbosity=-0.2."""
    columns: str = ""
    """With --normalize: your names for the layout's columns, as chosen=good,rejected=bad."""
    cpu_devices: int | None = None
    """With --normalize: emulate this many devices on the CPU."""


def main(argv: list[str]) -> None:
    options = parse_options(Options, argv, "jaxrm export")
    output = locate(options.output) if options.output else None
    run = RunFolder(options.run)
    if output is None and not run.exists():
        raise UserError(f"Say where to write the model of {options.run}, with --output.")
    trained = _open(options)
    output = output or run.path / _default_name(options, run, trained.step)
    try:
        export(trained, output, options.dtype, options.format)
    except OSError as error:
        raise UserError(f"Can't write {output}: {error}") from None
    print(output)


def _default_name(options: Options, run: RunFolder, step: int | None) -> str:
    """`export` is kept for the run's own model, exactly as it was trained."""
    own = step is None or step == (run.exported_step() or find_checkpoint(run.path).progress.step)
    ending = "" if own else f"-step-{step}"
    if options.format == "state_dict":
        return f"state_dict{ending}.pt"
    differences = {
        options.format: options.format != "auto",
        options.dtype: options.dtype != "float32",
        "rebased": options.base or options.quantize,
        "normalized": options.normalize,
    }
    marks = [mark for mark, differs in differences.items() if differs]
    return "-".join([run.export.name, *marks]) + ending


def _open(options: Options) -> TrainedModel:
    source: str | Path = options.run
    if is_run_or_checkpoint(path := locate(source)) and not (options.base or options.quantize):
        source = locate(str(find_checkpoint(path, options.step).folder))
    elif options.step is not None:
        raise UserError("--step needs a run folder, and goes with neither --base nor --quantize.")
    loading: dict[str, Any] = {"base": options.base, "quantize": options.quantize}
    if options.normalize:
        loading |= {"weights": options.weights, "cpu_devices": options.cpu_devices}
        engine = InferenceEngine(source, **loading)
        return normalized(engine, options.normalize, columns=options.columns)
    if options.weights or options.columns:
        raise UserError("--weights and --columns go with --normalize.")
    return open_trained(source, **loading)
