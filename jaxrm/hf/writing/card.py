"""The model card of an export, with a program that scores as training did."""

import json
import re
import textwrap
from pathlib import Path

from jaxrm.data.score_spec import ScoreSpec
from jaxrm.data.tokenization.endings import BEFORE_A_SPACE, at_answer
from jaxrm.data.tokenization.reasoning import REASONING, THOUGHT, last_thought, with_think_tags
from jaxrm.data.tokenization.rendered import Rendered
from jaxrm.data.tokenization.template import TurnMarks, fixed_clock, prints_date
from jaxrm.data.tokenization.texts import Tokenization
from jaxrm.hf.reading.folder import Task
from jaxrm.hf.reading.hub import locate
from jaxrm.hf.trained import TrainedModel
from jaxrm.hf.writing.classes import loading_class, loading_program, why_verl_fails
from jaxrm.storage.paths import has_scheme

_PIPELINES = {
    "sequence": "text-classification",
    "token": "token-classification",
    "causal": "text-generation",
}

_SCORE = '''

def encode(text):
    """The ids of a string or of a list of chat messages."""
    {as_chat}is_plain = isinstance(text, str)
    if is_plain:
        {plain}
    else:
        {chat}
    {ids}


@torch.no_grad()
def score(texts):
    batch = tokenizer.pad({{"input_ids": [encode(text) for text in texts]}}, return_tensors="pt")
    batch = batch.to(model.device)
    {result}


print(score(["A first text.", "A second, longer text."]))
'''

_STEP_SCORES = '''

@torch.no_grad()
def step_scores(prompt, steps):
    """The outputs that it was trained for. `prompt` is a string, or a list of chat messages."""
    is_plain, ends = isinstance(prompt, str), []
    if is_plain:
        text = {prefix!r} + prompt.removeprefix({prefix!r}) + ("\\n" if prompt[-1:].strip() else "")
    else:
        text = tokenizer.apply_chat_template(
            prompt, tokenize=False, add_generation_prompt=True{template}
        )
        if steps[0].lstrip().startswith("<think>") and text.rstrip().endswith("<think>"):
            text = text.rstrip().removesuffix("<think>")
        text += {gap}
    for step in steps:
        text += step.removesuffix({separator!r}) + {separator!r}
        ends.append(len(text) - 1)
    batch = tokenizer(text, add_special_tokens=is_plain, return_tensors="pt")
    outputs = model(input_ids=batch.input_ids.to(model.device)).logits
    return outputs[0, [batch.char_to_token(end) for end in ends]]
'''

_LAST_TURN = """while text[-1]["role"] != "assistant":  # A chat is read at the model's last turn.
    text = text[:-1]
text = copy.deepcopy(text)
for call in (call["function"] for turn in text for call in turn.get("tool_calls") or ()):
    if isinstance(call["arguments"], str):  # OpenAI's API spells them as JSON.
        call["arguments"] = json.loads(call["arguments"])"""
_SAMPLED = """# A reply follows the generation prompt just as it was sampled, reasoning and all.
asked = tokenizer.apply_chat_template(
    text[:-1], tokenize=False, add_generation_prompt=True{template}
)
reply = text[-1]["content"]
if reply.lstrip().startswith("<think>") and asked.rstrip().endswith("<think>"):
    asked = asked.rstrip().removesuffix("<think>")
text = asked + {gap} + reply + {ending!r}"""
_POLICY = """\
# The last reply follows the generation prompt, as the model saw that when it wrote the reply.
def render(turns, **more):
    return tokenizer.apply_chat_template({turns}, tokenize=False{template}, **more)

*before, reply = text
asked, text = render(before, add_generation_prompt=True), render(text)
if not text.startswith(asked):
    alone = render([{{"role": "user", "content": "Q"}}, reply])
    own = alone.partition("Q" + {opening!r})[2]
    has_thought = own.lstrip().startswith({thoughts!r})
    text = (asked.removesuffix({thought!r}) if {drops} else asked) + own"""
_WORDS_APART = '''

def adapted(turns):
    """The template would lose or move the words before a call, so they get a turn of their own."""
    found = []
    for number, turn in enumerate(turns):
        calls = turn.get("tool_calls") or []
{refusal}        if calls and turn.get("content"){answered}:
            found.append({{key: value for key, value in turn.items() if key != "tool_calls"}})
            turn = {{"role": "assistant", "content": "", "tool_calls": calls}}
        found.append(turn)
    return found
'''
_REFUSAL = """\
        if {}:
            raise ValueError("This chat needs more adapting. See the text above this program.")
"""
_ANSWERED = """ and any(
            later["role"] == "assistant" and not later.get("tool_calls") for later in turns[number:]
        )"""
_HAS_MORE = 'if any(map(text[-1].get, ("tool_calls", "reasoning_content", "thinking"))):'
_AS_QUESTION = """if isinstance(text, str):
        text = [{"role": "user", "content": text}]
    """
_ADAPTED = (
    "jaxrm also adapts a chat that the template would refuse or print only in part, as with a "
    "`developer` turn, a greeting, parallel calls, results out of order, or reasoning before a "
    "verdict's question. And it keeps control tokens in a message as text. The program does "
    "neither, so for such chats take the ids from `jaxrm score --ids`. "
)
_IDS_OF = {
    "before_pad": """ids = tokenizer(text, add_special_tokens=is_plain)["input_ids"]
while len(ids) > 1 and ids[-1] == {pad_id}:  # It was trained to be read before this token.
    ids.pop()
return ids""",
    "eos": """text = text.rstrip("\\n")  # OpenRLHF ends every text in EOS.
if not text.endswith(tokenizer.eos_token):
    text += " " + tokenizer.eos_token
return tokenizer(text, add_special_tokens=False)["input_ids"]""",
}
_PLAIN_IDS = 'return tokenizer(text, add_special_tokens=is_plain)["input_ids"]'

_RESULTS = {
    "sequence": "return model(**batch).logits",
    "token": "last = batch.attention_mask.sum(1) - 1\n"
    "    return model(**batch).logits[torch.arange(len(texts)), last]",
}

_GENERATE = """
prompt = tokenizer("Once upon a time", return_tensors="pt").to(model.device)
print(tokenizer.decode(model.generate(**prompt, max_new_tokens=20)[0]))
"""

_WHY_TOKEN = (
    "The head has a bias or is read at many tokens, which a stock sequence classifier can't do, so "
    "the model is a token classifier. A text's score is the output at its last token. "
)
_STEPS = (
    "It rates steps: the output at a step's last token is the logit of the step being right. With "
    "two outputs, that logit is the second less the first. A solution's score is its lowest "
    "step's, and not that of `score`, which reads a text's last token. "
)
_TURNS = "It rates a chat at the model's last turn. "
_OTHER_BASE = (
    "It was trained on NF4 kernels, not all of which `transformers` can make from this base, so "
    "the program's scores differ from those in training. A merged export has the exact ones. "
)
_CRITIC = "It is a critic: the output at a token is the value of the next one. "
_VERL = "verl loads it as a token classifier, and OpenRLHF with its own class."
_BIAS_OF_A_CRITIC = (
    "This critic's head has a bias. OpenRLHF would drop it, which shifts every value."
)
_APART = (
    "Tokenize the prompt, each step and each separator apart, and join the ids: `encode` below "
    "takes a text in one piece, which gives other ids. "
)

_SGLANG_CLASSIFIERS = [
    f"{prefix}ForSequenceClassification" for prefix in ("Llama", "Qwen2", "Qwen3", "Gemma2")
]
_VLLM = "vllm serve . --dtype bfloat16"
_SGLANG = "python -m sglang.launch_server --model-path . --dtype bfloat16"
_TYPE = (
    "Name the type: left alone, both can run float32 weights in float16, which may overflow. "
    "Scores round more in bfloat16 than in the program above."
)
_IDS = (
    "Neither adds a prefix or a terminator to a text, so send the ids that `encode` gives. "
    'To vLLM, post `{{"input": [ids], "use_activation": false}}` at `{route}`; without that '
    "setting it returns probabilities."
)


def model_card(trained: TrainedModel, as_adapter: bool) -> str:
    base, task, tokenization = trained.model.base.weights, trained.task, trained.tokenization
    on_hub = not (Path(base).is_dir() or has_scheme(base))
    source = base if on_hub else Path(base).name
    library = "peft" if as_adapter else "transformers"
    header = [f"library_name: {library}", f"pipeline_tag: {_PIPELINES[task]}", "tags: [jaxrm]"]
    header += [f"base_model: {json.dumps(locate(base).name)}"] if on_hub else []
    program = loading_program(trained, as_adapter)
    has_stock_class = loading_class(trained.model.base, task, as_adapter).stock
    if trained.score_spec.ending == "last_turn":
        program = "import copy\nimport json\n" + program
    if trained.score_spec.ending == "reply_start":
        program = "import re\n" + program
    if task == "causal":
        program += _GENERATE
    else:
        program += _scoring(task if has_stock_class else "token", tokenization, trained.score_spec)
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", program))])
    needs, remarks = f"`{library}`", _remarks(trained, as_adapter)
    if as_adapter and (model := trained.model).code_book:
        if not model.base.small_floats:
            needs = "`peft` and `bitsandbytes`"
        if model.base.small_floats or model.spec.moe:
            remarks += _OTHER_BASE
    return "\n".join(
        [
            *("---", *header, "---", ""),
            f"# {re.sub(r'[^A-Za-z0-9./-]+', ' ', source)}, trained with jaxrm",
            "",
            f"{remarks}Using it takes only {needs}:",
            *("", f"{fence}python", program + fence, ""),
            *("## In vLLM and SGLang", "", *_serving(trained, as_adapter), ""),
        ]
    )


def critic_warnings(trained: TrainedModel, as_adapter: bool) -> list[str]:
    """Return what an RL trainer would lose of this export, if it is a critic."""
    found = [why_verl_fails(trained, as_adapter), trained.has_bias and _BIAS_OF_A_CRITIC]
    return [warning for warning in found if warning] if trained.score_spec.is_critic else []


def _remarks(trained: TrainedModel, as_adapter: bool) -> str:
    settings, remarks = trained.tokenization.settings, ""
    if trained.objective:
        remarks += (
            f"The objective was `{trained.objective['name']}`, on texts of at most "
            f"{settings.max_length} tokens. "
        )
    if prints_date(trained.tokenization.tokenizer):
        remarks += f"The chat template prints a date, which the program fixes at {settings.date}. "
    if settings.as_chat:
        remarks += "A prompt and its response were rendered as a chat, so pass them as messages. "
    if settings.as_chat and not settings.is_first_revision:
        remarks += _ADAPTED
    if trained.task == "token":
        remarks += _WHY_TOKEN
    if trained.score_spec.is_critic:
        claim = [] if why_verl_fails(trained, as_adapter) else [_VERL]
        remarks += f"{_CRITIC}{' '.join(claim + critic_warnings(trained, as_adapter))} "
    if trained.score_spec.ending == "last_turn":
        remarks += _TURNS
    elif trained.score_spec.rates_steps:
        separator = re.sub(r"[^\w ]", lambda c: f"&#{ord(c[0])};", repr(settings.step_separator))
        remarks += f"{_STEPS}Each step ends in {separator}. "
        remarks += _APART if settings.steps_apart else ""
    return remarks


def _scoring(task: Task, tokenization: Tokenization, score_spec: ScoreSpec) -> str:
    ids = _IDS_OF.get(score_spec.ending, _PLAIN_IDS).format(pad_id=score_spec.pad_id)
    is_asked = tokenization.settings.as_chat and score_spec.ending == "reply_start"
    program = _adapting(tokenization) + _SCORE.format(
        as_chat=_AS_QUESTION * is_asked,
        plain=textwrap.indent(_plain_text(tokenization, score_spec), 8 * " ").lstrip(),
        chat=textwrap.indent(_chat_text(tokenization, score_spec), 8 * " ").lstrip(),
        ids=textwrap.indent(ids, 4 * " ").lstrip(),
        result=_RESULTS[task],
    )
    settings = tokenization.settings
    # A separator that ends in a space shares its token with the next step's first word.
    is_simple = settings.replies == "sampled" and not settings.step_separator.endswith(" ")
    if (
        score_spec.rates_steps
        and is_simple
        and not (score_spec.rates_turns or settings.steps_apart)
    ):
        program += _STEP_SCORES.format(
            prefix=settings.prefix,
            template=_template_argument(tokenization),
            gap=_gap(tokenization.marks, '"".join(steps)'),
            separator=settings.step_separator,
        )
    return program


def _template_argument(tokenization: Tokenization) -> str:
    if prints_date(tokenization.tokenizer):
        clock = fixed_clock(tokenization.settings.date)
        return f", chat_template={clock!r} + tokenizer.get_chat_template()"
    fallback = tokenization.fallback_template
    return f", chat_template={fallback!r}" if fallback else ""


def _plain_text(tokenization: Tokenization, score_spec: ScoreSpec) -> str:
    """The lines that give a string all that training gave it."""
    prefix, terminator, lines = tokenization.settings.prefix, tokenization.terminator, []
    if prefix:
        lines.append(f"text = {prefix!r} + text.removeprefix({prefix!r})")
    if score_spec.question[:1].strip():
        lines.append('text += "\\n" if text[-1:].strip() else ""')
    if score_spec.question:
        lines.append(f"text += {score_spec.question!r}")
    elif terminator and score_spec.ending != "reply_start":
        lines.append(f"text = text.removesuffix({terminator!r}) + {terminator!r}")
    if score_spec.ending == "reply_start" and not tokenization.settings.is_first_revision:
        space = ' + " "' * tokenization.settings.space_before_answer
        lines.append(f"if re.match({BEFORE_A_SPACE.pattern!r}, text[-1:]):  # Before the answer.")
        lines.append(f'    text = text.rstrip(" "){space}')
    return "\n".join(lines) or "pass"


def _chat_text(tokenization: Tokenization, score_spec: ScoreSpec) -> str:
    """The lines that make a string of messages."""
    template, lines = _template_argument(tokenization), []
    if score_spec.ending == "last_turn":
        lines.append(_LAST_TURN)
    is_whole = tokenization.settings.replies not in ("policy", "sampled")
    if _adapting(tokenization) and (is_whole or score_spec.ending == "reply_start"):
        lines.append("text = adapted(text)")
    if score_spec.question:
        lines.append(f'text = [*text, {{"role": "user", "content": {score_spec.question!r}}}]')
    settings, marks = tokenization.settings, tokenization.marks
    if score_spec.ending == "reply_start":
        asking = f"tokenize=False, add_generation_prompt=True{template}"
        lines += [
            f"text = tokenizer.apply_chat_template(text, {asking})",
            *_to_answer(tokenization),
        ]
    elif settings.replies == "sampled":
        sampled = _SAMPLED.format(template=template, gap=_gap(marks, "reply"), ending=marks.ending)
        other = _as_policy(tokenization, template)
        if _adapting(tokenization):
            sampled = "text = [*adapted(text[:-1]), text[-1]]\n" + sampled
        lines += [
            _HAS_MORE,
            textwrap.indent(other, "    "),
            "else:",
            textwrap.indent(sampled, "    "),
        ]
    elif settings.replies == "policy":
        lines.append(_as_policy(tokenization, template))
    else:
        lines.append(f"text = tokenizer.apply_chat_template(text, tokenize=False{template})")
    return "\n".join(lines)


def _adapting(tokenization: Tokenization) -> str:
    """Return the function `adapted`, if the template needs it. It refuses what it can't follow."""
    if tokenization.settings.is_first_revision:
        return ""
    changes = tokenization.chats.template.dialects[0].changes_to_calls
    if "words apart" not in changes:
        return ""
    refused = ["len(calls) > 1"] * ("in sequence" in changes)
    refused += ['(calls and turn.get("content"))'] * ("mended" in changes)
    answered = _ANSWERED * ("words as reasoning" in changes)
    refusal = _REFUSAL.format(" or ".join(refused)) if refused else ""
    return _WORDS_APART.format(refusal=refusal, answered=answered)


def _as_policy(tokenization: Tokenization, template: str) -> str:
    """Return the lines for a last reply that the template prints."""
    if tokenization.settings.is_first_revision:
        return f"text = tokenizer.apply_chat_template(text, tokenize=False{template})"
    asked = tokenization.chats.verdicts.answer_opening({})[0]
    thought = last_thought(asked)
    return _POLICY.format(
        turns="adapted(turns)" if _adapting(tokenization) else "turns",
        template=template,
        opening=asked.removesuffix(thought),
        thought=thought,
        thoughts=(*REASONING.opens, THOUGHT),
        drops="has_thought" if THOUGHT in with_think_tags(thought) else "True",
    )


def _gap(marks: TurnMarks, reply: str) -> str:
    """Return an expression for what comes before the words of the variable `reply`."""
    if not marks.channel:
        return repr(marks.gap)
    names_its_own = f'{reply}.startswith("<|") or {marks.channel_end!r} in {reply}'
    return f'("" if {names_its_own} else {marks.channel!r})'


def _to_answer(tokenization: Tokenization) -> list[str]:
    """Return the line that goes on from the generation prompt to where a verdict is read."""
    asked, opening = tokenization.chats.verdicts.answer_opening({})
    if not tokenization.settings.is_first_revision:
        opening = at_answer(Rendered(opening, True), tokenization.settings.space_before_answer).text
    return [f"text = text.removesuffix({asked!r}) + {opening!r}"] * (asked != opening)


def _serving(trained: TrainedModel, as_adapter: bool) -> list[str]:
    """How vLLM and SGLang serve the export."""
    base, task = trained.model.base, trained.task
    if as_adapter:
        return ["Merge it first, with `jaxrm export . --format merged --output FOLDER`."]
    if task == "causal":
        return ["```sh", _VLLM, _SGLANG, "```", "", _TYPE]
    found = loading_class(base, task, as_adapter)
    if task == "token" and base.family.token_head != "score":
        return ["Neither has a place for this head. Use `jaxrm serve .`, which has vLLM's routes."]
    commands = [f"{_VLLM} --runner pooling"]
    remarks = [_TYPE, _IDS.format(route="/classify" if task == "sequence" else "/pooling")]
    if task == "token":
        remarks.append("That route gives the outputs at many tokens, and not only the last.")
    if found.name in _SGLANG_CLASSIFIERS:
        commands.append(f"{_SGLANG} --is-embedding")
        remarks.append(
            'To SGLang, post `{"input_ids": [ids]}` at `/classify`; the scores are in `embedding`.'
        )
    else:
        remarks.append("For SGLang, no command is known that gives these scores.")
    return ["```sh", *commands, "```", "", " ".join(remarks)]
