"""This module names columns. It imports nothing heavy, since the server's client needs it too."""

import re
from typing import Any

COLUMNS = ("system", "history", "tools", "functions", "chat_template_kwargs")
"""The columns that reach the model beside a prompt and its response."""
RUBRICS = ("rubric", "rubrics")
QUESTION_COLUMNS = (*RUBRICS, "questions")
"""The columns that say what a judge is asked about the record's texts."""
VERDICT_COLUMNS = "verdict_columns"
"""This column may hold those that a verdict's prompt names, where no layout reads them."""


def column_name(key: Any) -> str:
    """Return the form in which column names are compared: `Prompt Answer ` is `prompt_answer`."""
    return re.sub(r"[\s-]+", "_", str(key).strip().lower())
