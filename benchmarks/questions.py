"""Made-up texts with questions whose answers can be checked. A seed gives the same ones everywhere.

The repair of chunks was tuned on these. `held_out.py` has those that it is judged on.
"""

import random
from typing import NamedTuple


class Question(NamedTuple):
    text: str
    answers: tuple[str, ...]  # the reply has to contain them all
    lead: str = ""  # the words before the answer, in its document


class Case(NamedTuple):
    seen: list[str]  # the parts of an earlier prompt
    asked: list[str]  # those of the prompt that the questions follow
    questions: list[Question]


def reordered(documents: list[str]) -> list[str]:
    """Six, so that none keeps its place, or the one before it."""
    return [documents[index] for index in (5, 3, 1, 4, 2, 0)]


def words(text: str) -> list[str]:
    return text.split()


_SYLLABLES = words("bar den fal gor hel kin lor mar nor pel ras sul tor val wen zan")
_ENDINGS = words("ford ton wick holm by mouth stead bridge")
_FIRST_NAMES = words(
    "Anna Boris Clara David Elena Felix Greta Hugo Irene Jonas Karin Lucas Maria Oscar Paula Simon"
)
# For each subject: the words before the fact, the question, and the answers.
_FACTS = {
    "mayor": ("The mayor of {} is", "Who is the mayor of {}?", _FIRST_NAMES),
    "export": (
        "The main export of {} is",
        "What is the main export of {}?",
        words("copper wool timber salt cheese glass honey marble paper rope silver tea"),
    ),
    "emblem": (
        "The animal on the flag of {} is the",
        "Which animal is on the flag of {}?",
        words("bear wolf otter stag heron falcon badger lynx swan horse salmon boar"),
    ),
    "founding": ("{} was founded in the year", "When was {} founded?", list(map(str, range(1100, 1800)))),
    "festival": (
        "The festival of {} is held in the month of",
        "In which month is the festival of {} held?",
        words("January February March April June July August September October November December"),
    ),
    "colour": (
        "The trams of {} are painted",
        "What colour are the trams of {}?",
        words("red green blue yellow white black orange purple brown grey"),
    ),
}
_SUBJECTS = [
    "The old market",
    "The railway station",
    "The town library",
    "The northern quarter",
    "The harbour wall",
    "The girls' school",
    "The corn exchange",
    "The water tower",
    "The brewery",
    "The stone bridge",
    "The botanical garden",
    "The county court",
]
_EVENTS = [
    "was rebuilt after a fire",
    "stood empty for many years",
    "draws visitors in summer",
    "was paid for by local merchants",
    "has twice been flooded",
    "is kept by volunteers",
    "was enlarged between the wars",
    "appears in several paintings",
]
_REMARKS = [
    "although few records survive",
    "and the council still argues about it",
    "as older residents like to recall",
    "which the guidebooks seldom mention",
    "despite the cost",
    "to the surprise of its neighbours",
]


def towns(seed: int) -> Case:
    """Documents of about 400 tokens, in two orders. They tell the same kinds of fact, as real ones do."""
    draw, count = random.Random(seed), 6
    names = [start.title() + draw.choice(_ENDINGS) for start in draw.sample(_SYLLABLES, count)]
    facts = {subject: draw.sample(values, count) for subject, (_, _, values) in _FACTS.items()}
    documents = []
    for index, name in enumerate(names):
        told = [f"{_FACTS[subject][0].format(name)} {values[index]}." for subject, values in facts.items()]
        filler = [
            f"{draw.choice(_SUBJECTS)} {draw.choice(_EVENTS)}, {draw.choice(_REMARKS)}." for _ in range(21)
        ]
        documents.append(f"Document: {name}\n" + " ".join(draw.sample(told + filler, 27)) + "\n\n")

    def about(subject: str, index: int) -> Question:
        lead, text = (form.format(names[index]) for form in _FACTS[subject][:2])
        return Question(text, (facts[subject][index],), lead)

    questions = [about(*pair) for pair in draw.sample([(s, i) for s in facts for i in range(count)], 21)]
    for _ in range(5):
        first, second = draw.sample(range(count), 2)
        both = f"{names[first]} and {names[second]}"
        answers = facts["mayor"][first], facts["mayor"][second]
        questions.append(Question(f"Who are the mayors of {both}?", answers))
    return Case(documents, reordered(documents), questions)
