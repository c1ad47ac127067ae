"""Which class of `transformers` loads an export."""

import dataclasses
import importlib

from jaxrm.hf.reading.folder import CLASSIFIERS, ModelFolder, Task


@dataclasses.dataclass(frozen=True)
class LoadingClass:
    name: str
    multimodal: bool
    """Whether it holds the text model inside a multimodal one."""
    stock: bool = True
    """If not, the export's card defines it."""
    auto: bool = True
    """Whether the Auto class of its task finds it."""


def loading_class(base: ModelFolder, task: Task, as_adapter: bool) -> LoadingClass:
    """An adapter is loaded onto its base. A merged model leaves the towers out, if it can."""
    # Without torch, the package's attribute of this name is a stand-in that raises.
    modeling_auto = importlib.import_module("transformers.models.auto.modeling_auto")

    classes = {
        "causal": modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
        "sequence": modeling_auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES,
        "token": modeling_auto.MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING_NAMES,
    }[task]
    text = classes.get(base.family.model_type)
    whole = classes.get(base.multimodal.model_type) if base.multimodal else None
    needs_whole = as_adapter and base.multimodal is not None
    if text and not needs_whole:
        return LoadingClass(text, multimodal=False)
    if whole:
        return LoadingClass(whole, multimodal=whole != text)
    prefix = class_prefix(base, needs_whole)
    if task == "causal":
        return LoadingClass(f"{prefix}ForConditionalGeneration", multimodal=True, auto=False)
    return LoadingClass(prefix + CLASSIFIERS[task], needs_whole, stock=False, auto=False)


def class_prefix(base: ModelFolder, multimodal: bool) -> str:
    return (base.multimodal if multimodal and base.multimodal else base.family).class_prefix


def why_no_stock_class(base: ModelFolder, task: Task, as_adapter: bool) -> str | None:
    if (found := loading_class(base, task, as_adapter)).stock:
        return None
    advice = ""
    if task == "token" and loading_class(base, "sequence", as_adapter).stock:
        advice = " A head without a bias that is read only at the last token has a stock class."
    return (
        f"transformers has no {found.name}, so its Auto classes won't load this run's export. "
        "`jaxrm score` and `jaxrm serve` will, and so will the program in the export's README.md, "
        f"which defines that class and needs no jaxrm.{advice}"
    )
