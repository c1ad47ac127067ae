"""Write the program of a judge's model card, which gives its probabilities in `transformers`."""

import inspect

from jaxrm.data import question, verdict_prompt
from jaxrm.data.score_spec import ScoreSpec
from jaxrm.data.tokenization.endings import BEFORE_A_SPACE
from jaxrm.data.tokenization.texts import Tokenization
from jaxrm.hf.writing.classes import indented

IMPORTS = """\
import itertools
import json
import re
import string
from collections.abc import Sequence
from typing import Any

import jinja2
"""
DESCRIPTION = (
    "This is a judge. It answers a question about a text with one token, and its probabilities are "
    "the softmax of its logits for the options' labels, divided by a temperature of {:.4g}."
)
SERVING = (
    "`jaxrm serve .` answers `POST /v1/systemone` with these probabilities. Another server gives "
    "them only for the prompts of the program above, and with its temperature."
)

_PROGRAM = '''
TEMPERATURE = {temperature!r}
WORDS = {words!r}  # For no and yes.


{wording}

def tokens_after(context, label):
    start = len(tokenizer.encode(context, add_special_tokens=False))
    return tokenizer.encode(context + label, add_special_tokens=False)[start:]


def is_chat(text):
    turns = text if isinstance(text, list) else []
    return bool(turns) and all(isinstance(turn, dict) and "role" in turn for turn in turns)


def render(text, question):
    """Return a string, chat messages or other JSON as a chat that ends where the answer starts."""
    if not is_chat(text):
        text = [{{"role": "user", "content": as_text(text)}}]{adapt}
    options = dict(tokenize=False, add_generation_prompt=True{template})
    asked = [{{"role": "user", "content": question}}] if question else []
    try:
        text = tokenizer.apply_chat_template(text + asked, **options)
    except jinja2.TemplateError:  # The template takes no two turns of the user in a row.
        joined = text[-1] | {{"content": text[-1]["content"] + "\\n" + question}}
        text = tokenizer.apply_chat_template([*text[:-1], joined], **options){to_answer}
    return text


@torch.no_grad()
def logits(prompt, labels, is_plain=False):
    """Return the calibrated logit of each label as the token that follows `prompt`."""
    tokens = [tokens_after("a" if label[0] == " " else "a\\n", label) for label in labels]
    if re.match({before_a_space!r}, prompt[-1:]):  # The model would write a space first.
        spaced = [tokens_after("a", " " + label.lstrip()) for label in labels]
        joins = all(len(ids) == 1 for ids in spaced)
        prompt, tokens = prompt.rstrip(" ") + ("" if joins else " "), spaced if joins else tokens
    ids = tokenizer(prompt, add_special_tokens=is_plain, return_tensors="pt").input_ids
    last = model(input_ids=ids.to(model.device)).logits[0, -1].float()
    return last[[ids[-1] for ids in tokens]] / TEMPERATURE


def answer(text, question):
    """Return each option's probability, for a question of the System One API. A noul's are those
    of no and yes."""
    count = len(question.get("criteria") or ())
    labels = {{"noul": WORDS, "score": string.digits[:count]}}.get(question["type"])
    if question["type"] == "choice":
        pairs = map("".join, itertools.product(string.ascii_uppercase, repeat=2))
        pairs = (pair for pair in pairs if len(tokens_after("a\\n", pair)) == 1)
        labels = list(itertools.islice(string.ascii_uppercase if count <= 26 else pairs, count))
    wording = word_question(question, [label.strip() for label in labels])
    return logits(render(text, wording), labels).softmax(0)


def meets(text, criterion, **columns):
    """Return the probability that a text meets one criterion of a rubric."""
{criterion}
    return logits(render(text, question.strip()), WORDS).softmax(0)[1].item()
{verdict}

print(answer("The lid was cracked.", {{"type": "noul", "instructions": "Was anything broken?"}}))
'''
_USUAL_CRITERION = """\
is_reply = is_chat(text) and text[-1]["role"] == "assistant"
what = {parts!r}[is_reply]
question = {wording!r}.format(
    what=what, yes=WORDS[1].strip(), no=WORDS[0].strip(), criterion=criterion.strip()
)"""
_VERDICT = '''

def score(text, **columns):
    """Return the verdict on a text: the logit of yes less that of no."""
    question = {question}
{body}
    return (yes - no).item()
'''
_OF_A_CHAT = "no, yes = logits(render(text, question), WORDS)"
_OF_ANY_TEXT = f"""\
if isinstance(text, str):
    text = {{prefix!r}} + text.removeprefix({{prefix!r}})
    text += "\\n" if question[:1].strip() and text[-1:].strip() else ""
    no, yes = logits(text + question, WORDS, is_plain=True)
else:
    {_OF_A_CHAT}"""


def question_code(prompt: str) -> str:
    """Return an expression for a verdict's question, which takes any column from `columns`."""
    parts = enumerate(verdict_prompt.parts_of(prompt))
    terms = [f"columns[{part!r}]" if n % 2 else repr(part) for n, part in parts if part]
    return " + ".join(terms) or '""'


def program(
    tokenization: Tokenization, score_spec: ScoreSpec, adapts: bool, template: str, to_answer: str
) -> str:
    """Return the code that follows the model's loading.

    Args:
        tokenization: The judge's tokenization.
        score_spec: Its words, its question and its temperature.
        adapts: Whether the card has a function `adapted` for chats.
        template: Any further arguments of `apply_chat_template`, after a comma.
        to_answer: Any statement that extends the generation prompt.
    """
    settings, prompt = tokenization.settings, score_spec.question
    criterion = _USUAL_CRITERION.format(parts=question.JUDGED_PART, wording=question.CRITERION)
    verdict = ""
    if verdict_prompt.CRITERION_FIELD in verdict_prompt.columns_of(prompt):
        criterion = f'columns["criterion"] = criterion.strip()\nquestion = {question_code(prompt)}'
    elif score_spec.gives_verdicts:
        body = _OF_A_CHAT if settings.as_chat else _OF_ANY_TEXT.format(prefix=settings.prefix)
        verdict = _VERDICT.format(question=question_code(prompt), body=indented(body))
    as_text = inspect.getsource(question.as_text)
    words = score_spec.words or tokenization.labels.words
    return _PROGRAM.format(
        temperature=score_spec.temperature,
        words=list(words),
        wording=f"{as_text}\n\n{inspect.getsource(question.word_question)}",
        adapt="\n    text = adapted(text)" if adapts else "",
        template=template,
        to_answer=to_answer and f"\n    {to_answer}",
        before_a_space=BEFORE_A_SPACE.pattern,
        criterion=indented(criterion),
        verdict=verdict,
    )
