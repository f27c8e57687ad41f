"""Texts and questions that played no part in tuning the repair of chunks. The facts are model-written."""

import ast
import random
import re
import sysconfig
from pathlib import Path

from benchmarks.questions import Case, Question, reordered, words

_DOCUMENTS, _SINGLE, _DOUBLE = 6, 21, 4
# The words before a fact, the question about it, and its possible values.
_Fact = tuple[str, str, str]

_SHIPS = words("Albatross Bellona Corsair Dauntless Endeavour Firefly Gannet Halcyon Intrepid Juno Kestrel")
_SHIP_FACTS: list[_Fact] = [
    ("The captain of {} is", "Who is the captain of {}?", "Moreau Okafor Lindgren Tanaka Rossi Novak Walsh"),
    (
        "The home port of {} is",
        "What is the home port of {}?",
        "Lisbon Oslo Dublin Naples Havana Sydney Riga",
    ),
    ("The cargo of {} is", "What is the cargo of {}?", "coffee wheat cotton sugar coal rubber tobacco"),
    ("The hull of {} is painted", "What colour is the hull of {}?", "red green blue yellow white black grey"),
    (
        "The cat aboard {} is called",
        "What is the cat aboard {} called?",
        "Biscuit Pepper Milo Luna Ginger Otto",
    ),
]
_SHIP_PARTS = words("boiler rudder galley anchor radio compass funnel keel winch lifeboat mast chartroom")
_SHIP_EVENTS = [
    "was replaced during the last refit",
    "gave trouble on the winter crossing",
    "passed its inspection without remark",
    "dates from the year of her launch",
    "was damaged in a storm off the cape",
    "is due for an overhaul next spring",
    "was taken from a sister ship",
    "has been praised by visiting pilots",
]
_SHIP_SOURCES = [
    "according to the surveyor's report",
    "as the logbook notes more than once",
    "or so the deckhands say",
    "though the owners dispute this",
    "which raised the insurance premium",
    "and the yard has sent its bill",
]

_SUBJECTS: dict[str, list[_Fact]] = {
    "the Marlow observatory": [
        ("The director of {} is", "Who is the director of {}?", "Hansen Petrov Alvarez Murphy"),
        ("The dome of {} is made of", "What is the dome of {} made of?", "copper aluminium fibreglass steel"),
        (
            "The favourite planet of {} is",
            "What is the favourite planet of {}?",
            "Saturn Neptune Venus Jupiter",
        ),
        (
            "The open day of {} is in",
            "In which month is the open day of {}?",
            "January April August November",
        ),
    ],
    "the Juniper bakery": [
        ("The founder of {} is", "Who is the founder of {}?", "Beatrice Tobias Yasmin Leopold"),
        (
            "The speciality of {} is",
            "What is the speciality of {}?",
            "gingerbread pretzels croissants muffins",
        ),
        (
            "The flour of {} comes from",
            "Where does the flour of {} come from?",
            "Canada Ukraine Argentina Poland",
        ),
        ("The closing day of {} is", "What is the closing day of {}?", "Monday Tuesday Wednesday Sunday"),
    ],
    "the Tarn compiler": [
        ("The maintainer of {} is", "Who is the maintainer of {}?", "Priya Gustav Mei Andre"),
        ("The language of {} is", "What is the language of {}?", "Haskell Rust Pascal Fortran"),
        ("The logo of {} shows a", "What does the logo of {} show?", "turtle hammer cactus lantern"),
        (
            "The licence of {} is called",
            "What is the licence of {} called?",
            "Apache Mozilla Eclipse Artistic",
        ),
    ],
    "the Quill expedition": [
        ("The leader of {} was", "Who was the leader of {}?", "Ingrid Malcolm Rosalind Ferdinand"),
        ("The destination of {} was", "What was the destination of {}?", "Greenland Tibet Patagonia Borneo"),
        ("The pack animals of {} were", "What were the pack animals of {}?", "mules camels llamas ponies"),
        ("The sponsor of {} was a", "Who was the sponsor of {}?", "brewery newspaper bank museum"),
    ],
    "the Velvet quartet": [
        ("The manager of {} is", "Who is the manager of {}?", "Desmond Colette Ibrahim Wanda"),
        ("The home town of {} is", "What is the home town of {}?", "Glasgow Memphis Vienna Toronto"),
        (
            "The lead instrument of {} is the",
            "What is the lead instrument of {}?",
            "clarinet cello banjo harp",
        ),
        (
            "The first album of {} is called",
            "What is the first album of {} called?",
            "Moonrise Embers Thunder",
        ),
    ],
    "the Osprey vaccine trial": [
        ("The statistician of {} is", "Who is the statistician of {}?", "Kowalski Nguyen Fischer Adebayo"),
        (
            "The disease studied in {} is",
            "Which disease is studied in {}?",
            "malaria cholera measles typhoid",
        ),
        ("The clinic of {} is in", "Where is the clinic of {}?", "Nairobi Lima Manila Dhaka"),
        ("The volunteers of {} are", "Who are the volunteers of {}?", "nurses students soldiers farmers"),
    ],
}
_PROSE_CHARACTERS = 1500

_MODULES = ("sched", "netrc", "fnmatch", "glob", "shelve", "queue", "cmd", "timeit", "filecmp", "copy")
_CONSTANTS = words(
    "BUFFER_SIZE CACHE_SLOTS DEFAULT_PORT HEADER_BYTES IDLE_SECONDS LINE_WIDTH MAX_DEPTH MIN_WORKERS "
    "PAGE_LIMIT POLL_INTERVAL QUEUE_LENGTH RANDOM_SEED SAMPLE_RATE SHARD_COUNT TAB_STOP TOKEN_BUDGET "
    "UPLOAD_QUOTA VERSION_CODE WARMUP_STEPS ZONE_OFFSET BATCH_ROWS FRAME_HEIGHT"
)
_CODE_CHARACTERS = 8000


def ships(seed: int, prose: str) -> Case:
    """Documents of about 400 tokens that look alike, down to their sentences."""
    draw = random.Random(seed)
    names = [f"the {name}" for name in draw.sample(_SHIPS, _DOCUMENTS)]
    values = [draw.sample(words(fact[2]), _DOCUMENTS) for fact in _SHIP_FACTS]
    documents, questions = [], []
    for index, name in enumerate(names):
        told, asked = _told(name, _SHIP_FACTS, [own[index] for own in values])
        filler = [
            f"The {draw.choice(_SHIP_PARTS)} {draw.choice(_SHIP_EVENTS)}, {draw.choice(_SHIP_SOURCES)}."
            for _ in range(20)
        ]
        documents.append(f"Report on {name}\n{' '.join(draw.sample(told + filler, len(told + filler)))}\n\n")
        questions.append(asked)
    return _case(draw, documents, questions)


def subjects(seed: int, prose: str) -> Case:
    """Documents of about 400 tokens: distant passages of the prose's second half, with facts in them."""
    draw, stride = random.Random(seed), len(prose) // 2 // _DOCUMENTS
    documents, questions = [], []
    for index, name in enumerate(draw.sample(list(_SUBJECTS), _DOCUMENTS)):
        start = len(prose) // 2 + index * stride + draw.randrange(max(1, stride - 2 * _PROSE_CHARACTERS))
        passage = " ".join(prose[start : start + 2 * _PROSE_CHARACTERS].split())
        sentences = re.split(r"(?<=\.) ", passage.partition(". ")[2][:_PROSE_CHARACTERS])[:-1]
        told, asked = _told(name, _SUBJECTS[name], [draw.choice(words(fact[2])) for fact in _SUBJECTS[name]])
        for sentence in told:
            sentences.insert(draw.randrange(len(sentences) + 1), sentence)
        documents.append(f"Notes on {name}\n{' '.join(sentences)}\n\n")
        questions.append(asked)
    return _case(draw, documents, questions)


def module(seed: int, prose: str) -> Case:
    """About 2,500 tokens of Python's own functions and of constants. The edit changes three and adds two."""
    draw, functions = random.Random(seed), []
    for name in _MODULES:
        source = Path(sysconfig.get_path("stdlib"), f"{name}.py").read_text(encoding="utf-8")
        nodes = (node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.FunctionDef))
        functions += [text for text in map(ast.unparse, nodes) if 150 < len(text) < 600]
    numbers = iter(draw.sample(range(100, 1000), 40))
    inner = {name: next(numbers) for name in draw.sample(_CONSTANTS, 20)}
    old = {name: next(numbers) for name in ("MAX_RETRIES", "LOG_LINES", "USER_LIMIT")}
    new = {name: next(numbers) for name in (*old, "DISK_BLOCKS", "SLEEP_TICKS")}
    parts = []
    for function in draw.sample(functions, len(functions)):
        parts += [f"{function}\n\n"] * (sum(map(len, parts)) < _CODE_CHARACTERS)
    for name, value in inner.items():
        parts.insert(draw.randrange(1, len(parts) + 1), f"{name} = {value}\n\n")

    def file(top: dict[str, int]) -> list[str]:
        constants = "".join(f"{name} = {value}\n" for name, value in top.items())
        return [f"```python\nimport os\nimport sys\n\n{constants}\n{''.join(parts)}```\n"]

    asked = [
        Question(f"What is the value of {name}?", (str(value),)) for name, value in (new | inner).items()
    ]
    return Case(file(old), file(new), draw.sample(asked, len(asked)))


def _told(name: str, facts: list[_Fact], values: list[str]) -> tuple[list[str], list[Question]]:
    pairs = list(zip(facts, values, strict=True))
    sentences = [f"{fact[0].format(name)} {value}." for fact, value in pairs]
    return sentences, [Question(fact[1].format(name), (value,)) for fact, value in pairs]


def _case(draw: random.Random, documents: list[str], questions: list[list[Question]]) -> Case:
    """Some of its questions need two documents."""
    pairs = [draw.sample(range(_DOCUMENTS), 2) for _ in range(_DOUBLE)]
    doubles = [_both(*(draw.choice(questions[index]) for index in pair)) for pair in pairs]
    singles = draw.sample([question for own in questions for question in own], _SINGLE)
    return Case(documents, reordered(documents), singles + doubles)


def _both(first: Question, second: Question) -> Question:
    return Question(f"{first.text} {second.text}", first.answers + second.answers)
