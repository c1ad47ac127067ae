"""Write a run's model, or convert any other, as a folder that stock `transformers` loads."""

from pathlib import Path
from typing import Any

from jaxrm.checkpoints.opening import find_checkpoint, is_run_or_checkpoint
from jaxrm.checkpoints.run_folder import RunFolder
from jaxrm.errors import UserError
from jaxrm.hf.writing import export as writing
from jaxrm.hf.writing.export import Format
from jaxrm.inference.engine import InferenceEngine
from jaxrm.inference.normalizing import normalized
from jaxrm.loading.model import StoredType
from jaxrm.loading.opening import open_trained
from jaxrm.loading.options import AnyRecords, Name, OutputWeights, Quantize
from jaxrm.sections import checks_arguments
from jaxrm.storage.paths import locate


@checks_arguments
def export(
    run: Name,
    /,
    output: Name | None = None,
    *,
    format: Format = "auto",
    step: int | None = None,
    dtype: StoredType = "float32",
    base: Name | None = None,
    quantize: Quantize | None = None,
    normalize: AnyRecords | None = None,
    weights: OutputWeights | None = None,
    columns: str = "",
    cpu_devices: int | None = None,
) -> Path:
    """Write a model as a folder that stock transformers or PEFT loads. It needs no accelerator.

    Args:
        run: A run folder or a checkpoint; or an adapter, a model or a state dict to convert.
        output: Where to write. By default in the run: export/ for its best model, or a name that
            says what differs, as in export-merged/ or export-step-40/; or state_dict.pt.
        format: `auto` is an adapter after LoRA, and else merged. `merged_unquantized` merges into
            the weights from before NF4, which changes the scores. `state_dict` is a torch file.
        step: Which checkpoint. By default the best, or the latest if nothing was validated.
        dtype: The type of the stored weights. Only float32 keeps them exactly.
        base: The model that a state dict belongs to, or where an adapter's base is now.
        quantize: How the base was held when an adapter from elsewhere was trained.
        normalize: Records on which the export's scores get a mean of 0 and a deviation of 1.
        weights: With normalize, first join the outputs into one, as in helpfulness=1,verbosity=-1.
        columns: With normalize, your names for the layout's columns, as chosen=good,rejected=bad.
        cpu_devices: With normalize, emulate this many devices on the CPU.

    Returns:
        The path that was written.
    """
    folder, target = RunFolder(run), locate(output) if output else None
    if target is None and not folder.exists():
        raise UserError(f"Say where to write the model of {run}, with --output.")
    source = run
    if is_run_or_checkpoint(locate(run)) and not (base or quantize):
        source = locate(str(find_checkpoint(locate(run), step).folder))
    elif step is not None:
        raise UserError("--step needs a run folder, and goes with neither --base nor --quantize.")

    loading: dict[str, Any] = {"base": base, "quantize": quantize}
    if normalize is not None:
        engine = InferenceEngine(source, weights=weights, cpu_devices=cpu_devices, **loading)
        trained = normalized(engine, normalize, columns=columns)
    elif weights or columns:
        raise UserError("--weights and --columns go with --normalize.")
    else:
        trained = open_trained(source, **loading)

    if target is None:
        differences = {
            format: format != "auto",
            dtype: dtype != "float32",
            "rebased": bool(base or quantize),
            "normalized": normalize is not None,
        }
        marks = [mark for mark, differs in differences.items() if differs]
        target = folder.path / _default_name(folder, trained.step, marks)
    try:
        writing.export(trained, target, dtype, format)
    except OSError as error:
        raise UserError(f"Can't write {target}: {error}") from None
    return target


def _default_name(run: RunFolder, step: int | None, marks: list[str]) -> str:
    """Return a name with `marks`. Plain `export` is kept for the run's own model, as it trained."""
    is_own = step is None or step == (
        run.exported_step() or find_checkpoint(run.path).progress.step
    )
    ending = "" if is_own else f"-step-{step}"
    if "state_dict" in marks:
        return f"state_dict{ending}.pt"
    return "-".join([run.export.name, *marks]) + ending
