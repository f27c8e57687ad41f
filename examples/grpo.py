"""Rewards short answers with TRL's GRPO, and one line more than without kvpass. Pass a number of steps."""

import sys
import tempfile

from datasets import Dataset
from peft import LoraConfig
from transformers import AutoModelForCausalLM
from trl import GRPOConfig, GRPOTrainer

import kvpass

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
STEPS = int(sys.argv[1]) if len(sys.argv) > 1 else 8
QUESTIONS = [f"What is {thing}?" for thing in ("a tide", "yeast", "a comet", "a fjord", "rust", "a sonnet")]


def brevity(completion_ids: list[list[int]], **_) -> list[float]:
    return [-float(len(set(ids))) for ids in completion_ids]


model = kvpass.optimize(AutoModelForCausalLM.from_pretrained(NAME, dtype="float32"))

with tempfile.TemporaryDirectory() as folder:
    settings = GRPOConfig(
        folder,
        max_steps=STEPS,
        num_generations=4,
        per_device_train_batch_size=4,
        max_completion_length=16,
        learning_rate=1e-4,
        logging_steps=1,
        save_strategy="no",
        use_cpu=True,
        bf16=False,  # most CPUs train faster in fp32
    )
    data = Dataset.from_dict({"prompt": [[{"role": "user", "content": text}] for text in QUESTIONS]})
    GRPOTrainer(model, brevity, settings, data, peft_config=LoraConfig(task_type="CAUSAL_LM")).train()

print(kvpass.report(model))  # of the last rollout
