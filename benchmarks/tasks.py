"""What a model is asked when speculation is measured. The given texts are those that Python ships."""

import ast
import itertools
import random
import re
import sysconfig
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics

# Spec-Bench's categories in which a reply has nothing to copy.
OPEN_CATEGORIES = ("writing", "roleplay", "stem", "humanities")
OPEN_CHAT = [
    "Why is the sea salty, and is it getting saltier?",
    "I have three days in Lisbon with two small children. What should we do?",
    "Tell me a story about a robot that learns to bake bread.",
    "What caused the First World War?",
    "How do I get better at public speaking?",
    "Explain inflation to a ten-year-old.",
    "You are a ship's cook in 1750. Describe your day.",
    "What are the arguments for and against nuclear power?",
    "How does a vaccine work?",
    "Write a letter to a neighbour whose dog barks all night.",
    "What should I know before I adopt a cat?",
    "Compare Stoicism with Buddhism.",
    "How do aeroplanes stay in the air?",
    "Give me advice for my first week as a manager.",
    "Describe a rainforest at night.",
    "Why do languages change over time?",
]
_MODULES = ("argparse", "calendar", "configparser", "difflib", "ftplib", "mailbox", "shutil", "tarfile")
_CODE_EDITS = (
    "Add type hints to this function.",
    "Add a one-line comment above the first statement of this function.",
    "Rename this function to `process`.",
)
_TEXT_EDITS = (
    "Correct any mistakes of spelling or grammar in this text, and give the whole corrected text.",
    "Quote this text word for word.",
    "Rewrite this text with British spelling.",
)
_RUN, _MAX_REPEATED = 8, 0.25


def code_edits() -> list[str]:
    functions = (text for module in _MODULES for text in _functions_of(module) if 500 < len(text) < 900)
    return _asked(
        _CODE_EDITS, [f"```python\n{text}\n```\nReply with the whole function." for text in functions]
    )


def text_edits() -> list[str]:
    paragraphs = (" ".join(part.split()) for topic in topics.values() for part in topic.split("\n\n"))
    is_prose = re.compile(r"[A-Z][\w ,.;:()'\u2019\"*-]{500,900}").fullmatch
    return _asked(_TEXT_EDITS, sorted(set(filter(is_prose, paragraphs))))


def loops(reply: list[int]) -> bool:
    """Whether too many of its runs of tokens have come up in it before. Speculation races through those."""
    runs = [tuple(reply[start : start + _RUN]) for start in range(len(reply) - _RUN)]
    return len(runs) - len(set(runs)) > _MAX_REPEATED * len(runs)


def _functions_of(module: str) -> Iterator[str]:
    source = Path(sysconfig.get_path("stdlib"), f"{module}.py").read_text(encoding="utf-8")
    return (ast.unparse(node) for node in ast.walk(ast.parse(source)) if isinstance(node, ast.FunctionDef))


def _asked(instructions: tuple[str, ...], texts: list[str]) -> list[str]:
    random.Random(0).shuffle(texts)
    return [f"{instruction}\n\n{text}" for instruction, text in zip(itertools.cycle(instructions), texts)]
