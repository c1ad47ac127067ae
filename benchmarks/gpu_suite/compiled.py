"""Run the strongest peer: `transformers`' layers under `torch.compile`, with packing.

It keeps every activation, pads almost nothing, and shares no prefixes. Its rows and their masks
are made before the clock starts. On a CPU nothing is compiled.
"""

import functools
import importlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers
from torch.nn import functional
from torch.nn.attention import flex_attention

from gpu_suite import workloads
from gpu_suite.figures import Figures, timed
from gpu_suite.peer import DEVICE, ON_GPU, load, mean_tokens, waited
from gpu_suite.workloads import Ids, Workload

SIDE = {"side": "compiled PyTorch"}
ROW_TOKENS = 16384

torch._dynamo.config.recompile_limit = 16
torch._dynamo.config.fail_on_recompile_limit_hit = True  # Or layers would silently run eagerly.


def _mask(subtree_end: torch.Tensor) -> Any:
    def sees(row: Any, head: Any, query: torch.Tensor, key: torch.Tensor) -> torch.Tensor:
        return (key <= query) & (query < subtree_end[key])

    make = flex_attention.create_block_mask if ON_GPU else flex_attention.create_mask
    return make(sees, None, None, len(subtree_end), len(subtree_end), device=DEVICE)


def _attend(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, mask: Any, scale: Any = None) -> Any:
    """Attend causally if there is no mask. FlexAttention has no backward pass on a CPU."""
    q, k, options = q.to(v.dtype), k.to(v.dtype), {"enable_gqa": True, "scale": scale}
    if isinstance(mask, flex_attention.BlockMask):
        return flex_attention.flex_attention(q, k, v, block_mask=mask, **options)
    return functional.scaled_dot_product_attention(q, k, v, mask, is_causal=mask is None, **options)


def _in_layer(module: Any, q: Any, k: Any, v: Any, _: Any, **given: Any) -> tuple[Any, None]:
    return _attend(q, k, v, given.get("row_mask"), given["scaling"]).transpose(1, 2), None


transformers.AttentionInterface.register("packed", _in_layer)


class _MoeWithLora(torch.nn.Module):
    """This module adds LoRA's terms to the weights of a router and its experts, as PEFT does.

    PEFT's own wrapper makes a new class in each call, which `torch.compile` can't keep up with.
    """

    def __init__(self, block: torch.nn.Module, rank: int) -> None:
        super().__init__()
        self.block, self.a, self.b = block, torch.nn.ParameterList(), torch.nn.ParameterList()
        for name, weight in block.named_parameters():
            (*experts, outputs, inputs), parts = weight.shape, 2 if "gate_up" in name else 1
            a = weight.new_empty(*experts, parts, rank, inputs).uniform_(-1, 1) * inputs**-0.5
            self.a.append(a)
            self.b.append(weight.new_zeros(*experts, parts, outputs // parts, rank))

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        terms = zip(self.block.named_parameters(), self.a, self.b, strict=True)
        merged = {name: w + (2 * b @ a).view(w.shape) for (name, w), a, b in terms}
        return torch.func.functional_call(self.block, merged, (hidden,))


def _add_lora(model: Any, rank: int) -> None:
    import peft

    moe_layers = [layer for layer in model.model.layers if hasattr(layer.mlp, "experts")]
    targets = ["q_proj", "k_proj", "v_proj", "o_proj"] if moe_layers else "all-linear"
    config = peft.LoraConfig(r=rank, lora_alpha=2 * rank, target_modules=targets)
    peft.get_peft_model(model.model, config, autocast_adapter_dtype=False)
    for layer in moe_layers:
        layer.mlp = _MoeWithLora(layer.mlp, rank)
    model.enable_input_require_grads()  # The first layer then shares the others' program.


def _is_hybrid(model: Any) -> bool:
    return "linear_attention" in getattr(model.config, "layer_types", ())


def _compiled_model(work: Workload, dtype: torch.dtype, lora_rank: int = 0) -> Any:
    model = load(work, dtype, attn_implementation="packed")
    if lora_rank:
        _add_lora(model, lora_rank)
    if _is_hybrid(model) and ON_GPU:
        importlib.import_module("fla")  # Without it `transformers` falls back to a slow loop.
    for layer in model.model.layers if ON_GPU else ():
        around_mixer = layer.mlp, layer.input_layernorm, layer.post_attention_layernorm
        for module in around_mixer if _is_hybrid(model) else [layer]:
            module.compile(dynamic=False)
    return model


class _Row(NamedTuple):
    inputs: dict[str, Any]
    reads: torch.Tensor
    """The positions at which the head is read."""
    places: torch.Tensor
    """The indices of those scores among all the texts' scores."""


class Rows:
    """This class packs texts into the fewest rows of about `tokens` tokens, all of one length.

    The head is read at the last token of each text, or at its last `reads[i]` tokens.
    """

    def __init__(
        self, model: Any, texts: list[Ids], tokens: int, reads: Sequence[int] = ()
    ) -> None:
        self.model, self.tokens = model, sum(map(len, texts))
        members: list[list[int]] = [[] for _ in range(-(-self.tokens // tokens))]
        sizes = np.zeros(len(members), int)
        for i in sorted(range(len(texts)), key=lambda i: -len(texts[i])):
            members[sizes.argmin()].append(i)
            sizes[sizes.argmin()] += len(texts[i])
        length, reads = -(-sizes.max() // 128) * 128, reads or [1] * len(texts)
        bounds, self.rows = np.cumsum([0, *reads]), []
        for row, size in zip(members, sizes, strict=True):
            parts = [texts[i] for i in row] + [[0] * (length - size)] * (len(row) > 1)
            ends = np.cumsum([len(part) for part in parts])
            inputs = {
                "input_ids": _joined(parts)[None],
                "position_ids": _joined([range(len(part)) for part in parts])[None],
            }
            if len(row) > 1:
                subtree_end = [[end] * len(part) for end, part in zip(ends, parts, strict=True)]
                inputs["row_mask"] = _mask(_joined(subtree_end))
            slots = [range(end - reads[i], end) for i, end in zip(row, ends, strict=False)]
            places = [range(bounds[i], bounds[i + 1]) for i in row]
            self.rows.append(_Row(inputs, _joined(slots), _joined(places)))

    def _scores(self, row: _Row) -> torch.Tensor:
        with torch.autocast(DEVICE, torch.bfloat16, enabled=self.model.dtype == torch.float32):
            hidden = self.model.model(**row.inputs, use_cache=False).last_hidden_state
        return hidden[0, row.reads].float() @ self.model.score.weight[0].float()

    def scores(self) -> torch.Tensor:
        scores = torch.cat([self._scores(row).detach() for row in self.rows])
        return scores[torch.cat([row.places for row in self.rows]).argsort()]

    def backward_of(self, loss: Callable[[Any], Any]) -> tuple[float, Callable[[], None]]:
        """Return the loss, and a function that runs both passes to add its gradient.

        The scores' gradient is found beforehand, so that a pair may lie in two rows at no cost.
        """
        scores = self.scores().requires_grad_()
        (value := loss(scores)).backward()

        def both_passes() -> None:
            for row in self.rows:
                self._scores(row).backward(scores.grad[row.places])

        return value.item(), both_passes


def _joined(parts: Sequence[Sequence[int]]) -> torch.Tensor:
    return torch.tensor(list(itertools.chain(*parts)), device=DEVICE)


def _bradley_terry(scores: torch.Tensor) -> torch.Tensor:
    return -functional.logsigmoid(scores[0::2] - scores[1::2]).mean()


@torch.no_grad()
def _time_scores(rows: Rows, repeats: int = 5) -> Figures:
    results = {"scores": rows.scores().tolist()}
    seconds = timed(waited(rows.scores), repeats, warm_ups=1)
    return SIDE | {"seconds": seconds, "tokens": rows.tokens, "results": results}


def _time_steps(rows: Rows, loss: Callable[[Any], Any]) -> Figures:
    weights = list(rows.model.parameters())
    optimizer = torch.optim.AdamW(weights, workloads.LR, weight_decay=0, fused=True)
    value, both_passes = rows.backward_of(loss)

    def step() -> torch.Tensor:
        optimizer.zero_grad()
        both_passes()
        norm = torch.nn.utils.clip_grad_norm_(weights, 1.0)
        optimizer.step()
        return norm

    results = {"loss": value, "grad_norm": step().item()}
    seconds = timed(waited(step), repeats=3, warm_ups=1)
    return SIDE | {"seconds": seconds, "tokens": rows.tokens, "results": results}


def micro_batch(work: Workload) -> Iterator[Figures]:
    """Time the texts of jaxrm's micro-batch, with bfloat16 weights and gradients."""
    case = work.left()
    model = _compiled_model(work, torch.bfloat16, case["lora_rank"])
    rows = Rows(model, case["texts"], case["tokens"])
    if case["forward_only"]:
        yield {"what": work.stage} | _time_scores(rows)
        return
    _, both_passes = rows.backward_of(_bradley_terry)
    both_passes()
    gradients = [weight.grad for weight in model.parameters() if weight.requires_grad]
    results = {
        "head_gradient": model.score.weight.grad[0].tolist(),
        "trained_weights": sum(gradient.numel() for gradient in gradients),
    }
    # Each side draws its own LoRA factors. In a random delta net, rounding to bfloat16 alone can
    # change the gradient's norm fourfold, on either side.
    if not case["lora_rank"] and not _is_hybrid(model):
        results["grad_norm"] = sum(g.float().square().sum().item() for g in gradients) ** 0.5
    seconds = timed(waited(both_passes), warm_ups=1)
    yield SIDE | {"what": work.stage, "seconds": seconds, "tokens": rows.tokens, "results": results}


def steps(work: Workload) -> Iterator[Figures]:
    """Repeat jaxrm's first step with float32 weights. Its size counts in pairs of mean length."""
    batches = work.left()
    texts = [text for pair in batches[0] for text in pair]
    rows = Rows(_compiled_model(work, torch.float32), texts, work.scaled(ROW_TOKENS))
    size = {"work": rows.tokens / mean_tokens(batches), "unit": "pairs"}
    yield {"what": "steps"} | _time_steps(rows, _bradley_terry) | size


def serve(work: Workload) -> Iterator[Figures]:
    """Score a quarter of the requests with no server around the model, alone or all together."""
    model = _compiled_model(work, torch.bfloat16)
    for name, clients, groups in work.requests():
        groups = groups[: len(groups) // 4]
        texts = [text for group in groups for text in group.texts]
        tokens = len(texts[0]) if clients == 1 else work.scaled(ROW_TOKENS)
        found = _time_scores(Rows(model, texts, tokens), repeats=2)
        yield SIDE | {
            "what": name,
            "seconds": [seconds / len(groups) for seconds in found["seconds"]],
            "work": groups[0].distinct_tokens,
            "unit": "distinct_tokens",
            "results": found["results"],
        }


def critic(work: Workload) -> Iterator[Figures]:
    """Time the values and a step on jaxrm's rollouts, with float32 weights."""
    groups = work.rollouts()
    texts = [text[:-1] for group in groups for text in group.texts]
    reads = [len(response) for group in groups for response in group.responses]
    rows = Rows(_compiled_model(work, torch.float32), texts, work.scaled(ROW_TOKENS), reads)
    yield {"what": "values"} | _time_scores(rows, repeats=2)
    yield {"what": "update"} | _time_steps(rows, lambda values: (values - 1).square().mean() / 2)


def attention(work: Workload) -> Iterator[Figures]:
    """Time both passes of FlexAttention, with the row's trees as its block mask."""
    attend = torch.compile(_attend, dynamic=False, disable=not ON_GPU)

    def both_passes(qkv: list[torch.Tensor], cotangent: torch.Tensor, mask: Any) -> list[Any]:
        out = attend(*qkv, mask)
        return [out.detach(), *torch.autograd.grad(out, qkv, cotangent)]

    for name, row, arrays in work.attention_inputs():
        *qkv, cotangent = (
            torch.from_numpy(x).to(DEVICE, torch.bfloat16).transpose(1, 2).contiguous()
            for x in arrays
        )
        mask = _mask(torch.from_numpy(row.subtree_end).to(DEVICE))
        run = functools.partial(both_passes, [x.requires_grad_() for x in qkv], cotangent, mask)
        yield {
            "side": "FlexAttention" if ON_GPU else "SDPA with a dense mask",
            "what": name,
            "results": workloads.samples([x.transpose(1, 2).float().cpu().numpy() for x in run()]),
            "seconds": timed(waited(run)),
        }
