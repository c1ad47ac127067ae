"""Write an export's model card, with a program that scores texts as training did."""

import json
import re
from pathlib import Path

from jaxrm.data import verdict_prompt
from jaxrm.data.score_spec import ScoreSpec
from jaxrm.data.tokenization.endings import BEFORE_A_SPACE, at_answer
from jaxrm.data.tokenization.reasoning import REASONING, THOUGHT, last_thought, with_think_tags
from jaxrm.data.tokenization.rendered import Rendered
from jaxrm.data.tokenization.template import TurnMarks, fixed_clock, prints_date
from jaxrm.data.tokenization.texts import Tokenization
from jaxrm.hf.reading.folder import Task
from jaxrm.hf.reading.hub import parse_model_name
from jaxrm.hf.trained import TrainedModel
from jaxrm.hf.writing import judge_card
from jaxrm.hf.writing.classes import indented, loading_class, loading_program, why_verl_fails
from jaxrm.storage.paths import has_scheme

_PIPELINES = {
    "sequence": "text-classification",
    "token": "token-classification",
    "causal": "text-generation",
}

_SCORE = '''

def encode(text{columns}):
    """Return the token ids of a string, or of a list of chat messages."""
{body}


@torch.no_grad()
def score(texts{columns}):
    ids = [encode(text{columns}) for text in texts]
    batch = tokenizer.pad({{"input_ids": ids}}, return_tensors="pt").to(model.device)
    {result}


print(score(["A first text.", "A second, longer text."]{examples}))
'''

_STEP_SCORES = '''

@torch.no_grad()
def step_scores(prompt, steps):
    """Return the outputs at each step's end. `prompt` is a string, or a list of chat messages."""
    is_plain = isinstance(prompt, str)
    ends = []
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

_LAST_TURN = """while text[-1]["role"] != "assistant":  # Score the last assistant turn.
    text = text[:-1]
text = copy.deepcopy(text)
for call in (call["function"] for turn in text for call in turn.get("tool_calls") or ()):
    if isinstance(call["arguments"], str):  # OpenAI's API gives them as a JSON string.
        call["arguments"] = json.loads(call["arguments"])"""
_SAMPLED_REPLY = """# Append the reply to the generation prompt as it was sampled.
prompt = tokenizer.apply_chat_template(
    text[:-1], tokenize=False, add_generation_prompt=True{template}
)
reply = text[-1]["content"]
if reply.lstrip().startswith("<think>") and prompt.rstrip().endswith("<think>"):
    prompt = prompt.rstrip().removesuffix("<think>")
text = prompt + {gap} + reply + {ending!r}"""
_POLICY = """\
# The last reply must follow the generation prompt that the model saw when it wrote the reply.
def render(turns, **options):
    return tokenizer.apply_chat_template({turns}, tokenize=False{template}, **options)

*history, reply = text
prompt = render(history, add_generation_prompt=True)
text = render(text)
if not text.startswith(prompt):
    short_chat = render([{{"role": "user", "content": "Q"}}, reply])
    reply_text = short_chat.partition("Q" + {opening!r})[2]
{join}"""
_JOIN_REPLY = "    text = prompt{trim} + reply_text"
_JOIN_REASONING_REPLY = """\
    if reply_text.lstrip().startswith({thoughts!r}):  # The reply opens its own reasoning.
        prompt = prompt{trim}
    text = prompt + reply_text"""
_WORDS_APART = '''

def adapted(turns):
    """Give the text before a tool call its own turn, as the template would drop or move it."""
    result = []
    for number, turn in enumerate(turns):
        calls = turn.get("tool_calls") or []
{refusal}        if calls and turn.get("content"){answered}:
            result.append({{key: value for key, value in turn.items() if key != "tool_calls"}})
            turn = {{"role": "assistant", "content": "", "tool_calls": calls}}
        result.append(turn)
    return result
'''
_REFUSAL = """\
        if {}:
            raise ValueError("This program can't adapt this chat. See the note on chats above it.")
"""
_ANSWERED = """ and any(
            later["role"] == "assistant" and not later.get("tool_calls") for later in turns[number:]
        )"""
_HAS_MORE = 'if any(map(text[-1].get, ("tool_calls", "reasoning_content", "thinking"))):'
_AS_QUESTION = """\
if isinstance(text, str):
    text = [{"role": "user", "content": text}]"""
_ADAPTED = (
    "jaxrm adapts chats that the chat template would reject or render only in part, such as those "
    "with a `developer` turn, an opening assistant turn, parallel tool calls, tool results out of "
    "order, or reasoning before a verdict's question. It also escapes special tokens inside "
    "messages. The program below does not do all of this, so get the token ids of such chats from "
    "`jaxrm score --ids`."
)
_IDS_OF = {
    "before_pad": """ids = tokenizer(text, add_special_tokens=is_plain)["input_ids"]
while len(ids) > 1 and ids[-1] == {pad_id}:  # The score is read before this token.
    ids.pop()
return ids""",
    "eos": """text = text.rstrip("\\n")  # OpenRLHF ends every text in EOS.
if not text.endswith(tokenizer.eos_token):
    text += " " + tokenizer.eos_token
return tokenizer(text, add_special_tokens=False)["input_ids"]""",
}
_IMPORTS = {"last_turn": "import copy\nimport json\n", "reply_start": "import re\n"}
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
    "The model is a token classifier, because its head has a bias or is read at many tokens, which "
    "the sequence classifiers of `transformers` don't support. A text's score is the output at its "
    "last token."
)
_STEPS = (
    "This is a process reward model: the output at a step's last token is the logit that the step "
    "is correct. With two outputs, that logit is the second minus the first. A solution's score is "
    "that of its lowest step, whereas `score` below reads only a text's last token."
)
_TURNS = "A chat is scored at its last assistant turn."
_OTHER_BASE = (
    "The adapter was trained on NF4 weights, and `transformers` can't quantize all of this base in "
    "the same way. So the program's scores differ from those in training. A merged export gives "
    "the exact scores."
)
_CRITIC = "This is a critic: the output at a token is the value for the next token."
_VERL = "verl loads it as a token classifier, and OpenRLHF with its own class."
_BIAS_OF_A_CRITIC = (
    "This critic's head has a bias. OpenRLHF would drop it, which shifts every value."
)
_APART = (
    "Tokenize the prompt, each step and each separator separately, and concatenate the ids. "
    "`encode` below tokenizes a text in one piece, which gives different ids."
)

_SGLANG_CLASSIFIERS = [
    f"{prefix}ForSequenceClassification" for prefix in ("Llama", "Qwen2", "Qwen3", "Gemma2")
]
_VLLM = "vllm serve . --dtype bfloat16"
_SGLANG = "python -m sglang.launch_server --model-path . --dtype bfloat16"
_TYPE = (
    "Always pass `--dtype`: by default, both servers may run float32 weights in float16, which can "
    "overflow. Scores in bfloat16 are less precise than those of the program above."
)
_IDS = (
    "Neither server adds the training prefix or terminator to a text, so send the ids from "
    '`encode`. With vLLM, post `{{"input": [ids], "use_activation": false}}` to `{route}`. Without '
    "`use_activation`, it returns probabilities."
)


def model_card(trained: TrainedModel, as_adapter: bool) -> str:
    """Return the text of an export's `README.md`."""
    model = trained.definition
    base = model.base.weights
    on_hub = not (Path(base).is_dir() or has_scheme(base))
    title = re.sub(r"[^A-Za-z0-9./-]+", " ", base if on_hub else Path(base).name)
    library = "peft" if as_adapter else "transformers"
    front_matter = [
        f"library_name: {library}",
        f"pipeline_tag: {_PIPELINES[trained.task]}",
        "tags: [jaxrm]",
    ]
    if on_hub:
        front_matter.append(f"base_model: {json.dumps(parse_model_name(base).name)}")
    packages = f"`{library}`"
    if as_adapter and model.quant_type and not model.base.float_format:
        packages += " and `bitsandbytes`"
    program = _program(trained, as_adapter)
    fence = _backticks_around(program, at_least=3)
    paragraphs = [
        "\n".join(["---", *front_matter, "---"]),
        f"# {title}, trained with jaxrm",
        *_description(trained, as_adapter),
        f"You need only {packages} to use the model:",
        f"{fence}python\n{program}{fence}",
        "## In vLLM and SGLang",
        *_serving(trained, as_adapter),
    ]
    return "\n\n".join(paragraphs) + "\n"


def _backticks_around(text: str, at_least: int) -> str:
    """Return a Markdown code delimiter that is longer than any run of backticks in `text`."""
    longest = max(map(len, re.findall("`+", text)), default=0)
    return "`" * max(at_least, longest + 1)


def _inline_code(text: str) -> str:
    """Return Markdown that shows any `text` literally, on one line."""
    text = "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)
    delimiter = _backticks_around(text, at_least=1)
    padding = " " if "`" in text else ""
    return f"{delimiter}{padding}{text}{padding}{delimiter}"


def critic_warnings(trained: TrainedModel, as_adapter: bool) -> list[str]:
    """Return warnings about what an RL trainer would fail to load, if the export is a critic."""
    if not trained.score_spec.is_critic:
        return []
    warnings = []
    if reason := why_verl_fails(trained, as_adapter):
        warnings.append(reason)
    if trained.has_bias:
        warnings.append(_BIAS_OF_A_CRITIC)
    return warnings


def _description(trained: TrainedModel, as_adapter: bool) -> list[str]:
    """Return the paragraphs that say how the model was trained, and what its outputs mean."""
    model = trained.definition
    settings = trained.tokenization.settings
    score_spec = trained.score_spec
    paragraphs = []
    if trained.objective:
        name = _inline_code(str(trained.objective["name"]))  # A user's loss may have any name.
        paragraphs.append(
            f"The model was trained with the objective {name}, on texts of at most "
            f"{settings.max_length} tokens."
        )
    if prints_date(trained.tokenization.tokenizer):
        paragraphs.append(
            f"The chat template prints the date, which the program below sets to {settings.date}."
        )
    if settings.as_chat:
        paragraphs.append("Prompts and responses were rendered as chats, so pass them as messages.")
    # Without `as_chat` the data may still have held chats, and nothing saved says whether it did.
    if not settings.is_first_revision:
        paragraphs.append(_ADAPTED)
    if score_spec.is_judge:
        paragraphs.append(judge_card.DESCRIPTION.format(score_spec.temperature))
    if trained.task == "token":
        paragraphs.append(_WHY_TOKEN)
    if score_spec.is_critic:
        sentences = [_CRITIC]
        if not why_verl_fails(trained, as_adapter):
            sentences.append(_VERL)
        paragraphs.append(" ".join(sentences + critic_warnings(trained, as_adapter)))
    if score_spec.ending == "last_turn":
        paragraphs.append(_TURNS)
    elif score_spec.rates_steps:
        separator = _inline_code(repr(settings.step_separator))
        paragraphs.append(f"{_STEPS} Each step ends in {separator}.")
        if settings.steps_apart:
            paragraphs.append(_APART)
    if as_adapter and model.quant_type and (model.base.float_format or model.spec.moe):
        paragraphs.append(_OTHER_BASE)
    return paragraphs


def _program(trained: TrainedModel, as_adapter: bool) -> str:
    """Return the card's Python program, which loads the model and scores or generates text."""
    if trained.score_spec.is_judge:
        loading = judge_card.IMPORTS + loading_program(trained, as_adapter)
        return loading + _judging(trained.tokenization, trained.score_spec)
    imports = _IMPORTS.get(trained.score_spec.ending, "")
    loading = imports + loading_program(trained, as_adapter)
    if trained.task == "causal":
        return loading + _GENERATE
    # A class that the card defines gives its outputs at every token.
    is_stock = loading_class(trained.definition.base, trained.task, as_adapter).stock
    task = trained.task if is_stock else "token"
    return loading + _scoring(task, trained.tokenization, trained.score_spec)


def _judging(tokenization: Tokenization, score_spec: ScoreSpec) -> str:
    adapting, template = _adapting(tokenization), _template_argument(tokenization)
    to_answer = "".join(_to_answer(tokenization))
    program = judge_card.program(tokenization, score_spec, bool(adapting), template, to_answer)
    return adapting + program


def _scoring(task: Task, tokenization: Tokenization, score_spec: ScoreSpec) -> str:
    """Return the code that defines `encode`, `score` and, if it applies, `step_scores`."""
    body = indented(_encode_body(tokenization, score_spec))
    named = verdict_prompt.columns_of(score_spec.question)
    program = _adapting(tokenization) + _SCORE.format(
        body=body,
        result=_RESULTS[task],
        columns=", **columns" if named else "",
        examples=f", **{dict.fromkeys(named, 'A column.')}" if named else "",
    )
    settings = tokenization.settings
    has_step_scores = (
        score_spec.rates_steps
        and not score_spec.rates_turns
        and not settings.steps_apart
        and settings.replies == "sampled"
        # A separator that ends in a space shares its token with the next step's first word.
        and not settings.step_separator.endswith(" ")
    )
    if has_step_scores:
        program += _STEP_SCORES.format(
            prefix=settings.prefix,
            template=_template_argument(tokenization),
            gap=_gap(tokenization.marks, '"".join(steps)'),
            separator=settings.step_separator,
        )
    return program


def _encode_body(tokenization: Tokenization, score_spec: ScoreSpec) -> str:
    """Return the body of the card's function `encode`."""
    lines = []
    if tokenization.settings.as_chat and score_spec.ending == "reply_start":
        lines.append(_AS_QUESTION)
    lines.append("is_plain = isinstance(text, str)")
    if plain := _plain_text(tokenization, score_spec):
        lines += ["if is_plain:", indented(plain), "else:"]
    else:
        lines.append("if not is_plain:")
    lines.append(indented(_chat_text(tokenization, score_spec)))
    lines.append(_IDS_OF.get(score_spec.ending, _PLAIN_IDS).format(pad_id=score_spec.pad_id))
    return "\n".join(lines)


def _template_argument(tokenization: Tokenization) -> str:
    """Return the `chat_template` argument that the card's code needs, with a comma, or ""."""
    if prints_date(tokenization.tokenizer):
        clock = fixed_clock(tokenization.settings.date)
        return f", chat_template={clock!r} + tokenizer.get_chat_template()"
    fallback = tokenization.fallback_template
    return f", chat_template={fallback!r}" if fallback else ""


def _plain_text(tokenization: Tokenization, score_spec: ScoreSpec) -> str:
    """Return the code, if any, that adds training's prefix and ending to a string."""
    prefix = tokenization.settings.prefix
    terminator = tokenization.terminator
    lines = []
    if prefix:
        lines.append(f"text = {prefix!r} + text.removeprefix({prefix!r})")
    question = judge_card.question_code(score_spec.question)
    if score_spec.question[:1].strip():
        lines.append('text += "\\n" if text[-1:].strip() else ""')
    if score_spec.question:
        lines.append(f"text += {question}")
    elif terminator and score_spec.ending != "reply_start":
        lines.append(f"text = text.removesuffix({terminator!r}) + {terminator!r}")
    if score_spec.ending == "reply_start" and not tokenization.settings.is_first_revision:
        space = ' + " "' if tokenization.settings.space_before_answer else ""
        lines.append(f"if re.match({BEFORE_A_SPACE.pattern!r}, text[-1:]):  # Before the answer.")
        lines.append(f'    text = text.rstrip(" "){space}')
    return "\n".join(lines)


def _chat_text(tokenization: Tokenization, score_spec: ScoreSpec) -> str:
    """Return the code that renders a list of messages as a string."""
    template = _template_argument(tokenization)
    lines = []
    if score_spec.ending == "last_turn":
        lines.append(_LAST_TURN)
    renders_whole_chat = tokenization.settings.replies not in ("policy", "sampled")
    if _adapting(tokenization) and (renders_whole_chat or score_spec.ending == "reply_start"):
        lines.append("text = adapted(text)")
    if score_spec.question:
        question = judge_card.question_code(score_spec.question)
        lines.append(f'text = [*text, {{"role": "user", "content": {question}}}]')
    settings = tokenization.settings
    marks = tokenization.marks
    if score_spec.ending == "reply_start":
        arguments = f"tokenize=False, add_generation_prompt=True{template}"
        lines += [
            f"text = tokenizer.apply_chat_template(text, {arguments})",
            *_to_answer(tokenization),
        ]
    elif settings.replies == "sampled":
        sampled = _SAMPLED_REPLY.format(
            template=template, gap=_gap(marks, "reply"), ending=marks.ending
        )
        templated = _as_policy(tokenization, template)
        if _adapting(tokenization):
            sampled = "text = [*adapted(text[:-1]), text[-1]]\n" + sampled
        lines += [_HAS_MORE, indented(templated), "else:", indented(sampled)]
    elif settings.replies == "policy":
        lines.append(_as_policy(tokenization, template))
    else:
        lines.append(f"text = tokenizer.apply_chat_template(text, tokenize=False{template})")
    return "\n".join(lines)


def _adapting(tokenization: Tokenization) -> str:
    """Return the code of the card's function `adapted`, or "" if the template needs none.

    That function raises for a chat that it can't adapt as jaxrm does.
    """
    if tokenization.settings.is_first_revision:
        return ""
    changes = tokenization.chats.template.dialects[0].changes_to_calls
    if "words apart" not in changes:
        return ""
    refused = []
    if "in sequence" in changes:
        refused.append("len(calls) > 1")
    if "mended" in changes:
        refused.append('(calls and turn.get("content"))')
    answered = _ANSWERED if "words as reasoning" in changes else ""
    refusal = _REFUSAL.format(" or ".join(refused)) if refused else ""
    return _WORDS_APART.format(refusal=refusal, answered=answered)


def _as_policy(tokenization: Tokenization, template: str) -> str:
    """Return the code that renders a chat's last reply with the template, after its prompt."""
    if tokenization.settings.is_first_revision:
        return f"text = tokenizer.apply_chat_template(text, tokenize=False{template})"
    generation_prompt = tokenization.chats.verdicts.answer_opening({})[0]
    thought = last_thought(generation_prompt)
    trim = f".removesuffix({thought!r})" if thought else ""
    join = _JOIN_REASONING_REPLY if THOUGHT in with_think_tags(thought) else _JOIN_REPLY
    return _POLICY.format(
        turns="adapted(turns)" if _adapting(tokenization) else "turns",
        template=template,
        opening=generation_prompt.removesuffix(thought),
        join=join.format(trim=trim, thoughts=(*REASONING.opens, THOUGHT)),
    )


def _gap(marks: TurnMarks, reply: str) -> str:
    """Return code for the text between the generation prompt and the expression `reply`."""
    if not marks.channel:
        return repr(marks.gap)
    has_channel = f'{reply}.startswith("<|") or {marks.channel_end!r} in {reply}'
    return f'("" if {has_channel} else {marks.channel!r})'


def _to_answer(tokenization: Tokenization) -> list[str]:
    """Return the code, if any, that extends the generation prompt to where a verdict is read."""
    generation_prompt, opening = tokenization.chats.verdicts.answer_opening({})
    if not tokenization.settings.is_first_revision:
        opening = at_answer(Rendered(opening, True), tokenization.settings.space_before_answer).text
    if generation_prompt == opening:
        return []
    return [f"text = text.removesuffix({generation_prompt!r}) + {opening!r}"]


def _serving(trained: TrainedModel, as_adapter: bool) -> list[str]:
    """Return the paragraphs on how to serve the export with vLLM and SGLang."""
    base, task = trained.definition.base, trained.task
    if trained.score_spec.is_judge:
        return [judge_card.SERVING]
    if as_adapter:
        return ["Merge the adapter first, with `jaxrm export . --format merged --output FOLDER`."]
    if task == "token" and base.family.token_head != "score":
        return ["Neither server can load this head. Use `jaxrm serve .`, which has vLLM's routes."]
    commands = [_VLLM, _SGLANG]
    sentences = [_TYPE]
    if task != "causal":
        commands = [f"{_VLLM} --runner pooling"]
        sentences.append(_IDS.format(route="/classify" if task == "sequence" else "/pooling"))
        if task == "token":
            sentences.append("That route returns the outputs at many tokens, not only the last.")
        if loading_class(base, task, as_adapter).name in _SGLANG_CLASSIFIERS:
            commands.append(f"{_SGLANG} --is-embedding")
            sentences.append(
                'With SGLang, post `{"input_ids": [ids]}` to `/classify`. The scores are in '
                "`embedding`."
            )
        else:
            sentences.append("No SGLang command is known to give these scores.")
    return ["\n".join(["```sh", *commands, "```"]), " ".join(sentences)]
