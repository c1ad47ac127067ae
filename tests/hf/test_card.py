"""A model card describes its model, whatever the model's settings and names."""

import ast
import dataclasses
import re

import pytest
from markdown_it import MarkdownIt

from jaxrm.hf.writing.card import model_card
from tests.hf import scores


@pytest.mark.parametrize(
    ("name", "shown"),
    [
        ("losses.py:hinge", "losses.py:hinge"),
        ("`<b>*x*</b> {0}``", "`<b>*x*</b> {0}``"),
        ("a\n\n```python\nexit()\n```\n", r"a\n\n```python\nexit()\n```\n"),
    ],
)
def test_an_objectives_name_is_plain_text(tiny, name, shown):
    trained = dataclasses.replace(scores.as_if_trained(tiny()), objective={"name": name})
    blocks = MarkdownIt().parse(model_card(trained, as_adapter=False))
    (sentence,) = [block for block in blocks if "with the objective" in block.content]
    assert [part.type for part in sentence.children] == ["text", "code_inline", "text"]
    assert sentence.children[1].content == shown
    assert [block.info for block in blocks if block.type == "fence"] == ["python", "sh"]


@pytest.mark.parametrize("revision", [1, 2])
def test_the_note_on_adapted_chats_does_not_depend_on_as_chat(tiny, revision):
    """Data that mixes chats and plain texts leaves `as_chat` off. Revision 1 adapted no chat."""
    trained = scores.as_if_trained(tiny(), {"data.as_chat": False, "data.revision": revision})
    assert ("jaxrm score --ids" in model_card(trained, as_adapter=False)) == (revision > 1)


def test_a_program_that_adds_nothing_to_a_string_has_no_empty_branch(tiny):
    trained = scores.as_if_trained(tiny(), {"data.terminator": "none"})
    (program,) = re.findall(r"(?s)```python\n(.*?)```", model_card(trained, as_adapter=False))
    assert not any(isinstance(node, ast.Pass) for node in ast.walk(ast.parse(program)))
