"""Runs a multiple-choice task on local data with lm-eval. A question's choices share its context."""

from datasets import Dataset, DatasetDict
from lm_eval import simple_evaluate
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager
from transformers import AutoModelForCausalLM

import kvpass

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
CAPITALS = {"France": "Paris", "Peru": "Lima", "Kenya": "Nairobi", "Japan": "Tokyo"}

choices = [f"the city of {city}." for city in CAPITALS.values()]
questions = Dataset.from_list([{"country": name, "right": right} for right, name in enumerate(CAPITALS)])
task = {
    "task": "capitals",
    "custom_dataset": lambda **_: DatasetDict(test=questions),
    "test_split": "test",
    "output_type": "multiple_choice",
    "doc_to_text": "Question: Where does the government of {{country}} have its seat?\nAnswer: In",
    "doc_to_choice": choices,
    "doc_to_target": "right",
    "metric_list": [{"metric": "acc"}],
}

model = kvpass.optimize(AutoModelForCausalLM.from_pretrained(NAME), strict=True)
results = simple_evaluate(
    HFLM(model, batch_size=4),
    tasks=[task],
    task_manager=TaskManager(include_defaults=False),
    bootstrap_iters=0,
)
print("accuracy:", results["results"]["capitals"]["acc,none"])
print(kvpass.cache(model).stats())
