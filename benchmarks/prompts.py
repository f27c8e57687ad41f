"""The prompts and texts that answers are judged on."""

import json
import pydoc_data.topics
from collections.abc import Container
from pathlib import Path

from kvpass import KVPassError
from kvpass.cli import prompt_files

REFERENCE = "\n".join(pydoc_data.topics.topics.values())  # of the Python language
BUILT_IN = [
    "The history of the printing press begins",
    "Write a short story about a lighthouse keeper who is afraid of the dark.",
    'def parse_config(path):\n    """Read key=value lines into a dict."""\n',
    "SELECT customers.name, COUNT(*) FROM orders",
    "Question: What is 17 times 23? Work it out step by step.\nAnswer:",
    "Translate into French: The museum is closed on Mondays.",
    "Der schnellste Weg von Hamburg nach München führt",
    "春眠不觉晓\uff0c处处闻啼鸟。",
    "Ingredients: flour, water, salt, yeast.\nMethod:\n1.",
    '{"id": 4021, "name": "Harbour bridge", "tags": [',
    "Photosynthesis is the process by which",
    "Dear hiring committee,\n\nI am writing to apply for",
    "A",
    "1, 1, 2, 3, 5, 8, 13,",
    "User: My laptop will not turn on. 😩 What should I try?\nAssistant:",
    "Theorem. There are infinitely many primes.\nProof.",
    "#include <stdio.h>\n\nint main(int argc, char **argv) {",
    "Arguments for and against a four-day working week:\n-",
    "O wind of autumn, over fields of grain,\n",
    "Minutes of the meeting. "
    + "The committee heard a report on the bridge and adjourned. " * 30
    + "In summary,",
]


def read_text(path: Path | None) -> str:
    try:
        return prompt_files.read_text(path) if path else REFERENCE
    except KVPassError as error:
        raise SystemExit(str(error)) from error


def read_prompts(path: Path, categories: Container[str] | None = None) -> list[str]:
    """JSON Lines in Spec-Bench's form: the first of each line's "turns", unless of another "category"."""
    lines = read_text(path).split("\n")
    prompts = []
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        try:
            turns = (question := json.loads(line))["turns"]
        except (ValueError, KeyError, TypeError):
            turns = None
        if not (isinstance(turns, list) and turns and isinstance(turns[0], str) and turns[0]):
            raise SystemExit(f'{path}, line {number}: expected an object such as {{"turns": ["a prompt"]}}.')
        category = str(question.get("category") or "").strip().lower()
        if categories is None or not category or category in categories:
            prompts.append(turns[0])
    if not prompts:
        raise SystemExit(
            f"{path} holds no prompts" + (f" of the categories {categories}." if categories else ".")
        )
    return prompts
