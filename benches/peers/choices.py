"""Multiple-choice scoring beside lm-evaluation-harness, on SmolLM2-135M in f32, in alternating runs.

usage: choices.py ASHLOOM TEXT [--questions N] [--rounds N]

It makes three local tasks from a text, and fails unless both programs give every choice the same log-probability and
every task the same accuracies. Ashloom's time is that of its whole process. The harness's leaves out its imports and
the loading of the model. It needs the packages lm_eval and accelerate.
"""

import argparse
import json
import os
import random
import statistics
import subprocess
import tempfile
import time
from pathlib import Path
from typing import Any

import lm_eval
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager

MODEL = "HuggingFaceTB/SmolLM2-135M"
HARNESS_BATCH = 16
# For each task: the fewest and the most words of a context, and of a choice. With none, the choices are A to D.
TASKS = {"endings": ((25, 70), (6, 24)), "answers": ((8, 25), (1, 8)), "letters": ((40, 100), None)}
TOLERANCE = 2e-5


def questions(words: list[str], task: str, count: int) -> list[dict[str, Any]]:
    """The right choice is how the text goes on. Some contexts are empty, and some end in white space."""
    chance = random.Random(0)
    context_words, choice_words = TASKS[task]
    made = []
    for number in range(count):
        start = chance.randrange(len(words) - 200)
        end = start + chance.randint(*context_words)
        context = "" if number % 50 == 3 else " ".join(words[start:end]) + ["", "", " ", "\n"][number % 4]
        label = chance.randrange(4)
        choices = list("ABCD")
        if choice_words:
            starts = [end if index == label else chance.randrange(len(words) - 30) for index in range(4)]
            choices = [" ".join(words[first : first + chance.randint(*choice_words)]) for first in starts]
        made.append({"context": context, "choices": choices, "label": label})
    return made


def run_harness(model: Any, data: Path) -> tuple[float, dict[str, Any], list[list[float]]]:
    task = {
        "task": "local",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(data)}, "cache_dir": str(data.parent / "datasets")},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "context",
        "doc_to_choice": "choices",
        "doc_to_target": "label",
        "metric_list": [{"metric": "acc"}, {"metric": "acc_norm"}],
    }
    manager = TaskManager(include_defaults=False)
    started = time.perf_counter()
    results = lm_eval.simple_evaluate(model, tasks=[task], task_manager=manager, bootstrap_iters=0)
    seconds = time.perf_counter() - started
    samples = sorted(results["samples"]["local"], key=lambda sample: sample["doc_id"])
    log_probs = [[log_prob for log_prob, _ in sample["filtered_resps"]] for sample in samples]
    return seconds, results["results"]["local"], log_probs


def run_ashloom(ashloom: str, data: Path) -> tuple[float, dict[str, Any], list[list[float]]]:
    examples = data.with_suffix(".scores")
    command = [ashloom, "eval", MODEL, "--data", str(data), "--json", "--examples", str(examples)]
    # The harness has downloaded the model already.
    environment = os.environ | {"HF_HUB_OFFLINE": "1"}
    started = time.perf_counter()
    output = subprocess.run(command, check=True, stdout=subprocess.PIPE, env=environment).stdout
    seconds = time.perf_counter() - started
    return seconds, json.loads(output), [json.loads(line)["log_probs"] for line in examples.read_text().splitlines()]


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("ashloom")
    parser.add_argument("text", type=Path)
    parser.add_argument("--questions", type=int, default=60)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    words = arguments.text.read_text().split()
    model = HFLM(MODEL, device="cpu", dtype="float32", batch_size=HARNESS_BATCH)

    for task in TASKS:
        with tempfile.TemporaryDirectory() as folder:
            data = Path(folder) / "task.jsonl"
            data.write_text("".join(json.dumps(one) + "\n" for one in questions(words, task, arguments.questions)))
            ratios = []
            for _ in range(arguments.rounds):
                their_seconds, their_scores, their_log_probs = run_harness(model, data)
                seconds, scores, log_probs = run_ashloom(arguments.ashloom, data)
                ratios.append(their_seconds / seconds)

        pairs = zip(sum(log_probs, []), sum(their_log_probs, []), strict=True)
        error = max(abs(own / theirs - 1) for own, theirs in pairs)
        assert error < TOLERANCE, f"{task}: log-probabilities differ by {error}"
        assert scores["accuracy"] == their_scores["acc,none"], (scores, their_scores)
        assert scores["accuracy_norm"] == their_scores["acc_norm,none"], (scores, their_scores)
        print(
            f"{task}: accuracy {scores['accuracy']:.3f} and {scores['accuracy_norm']:.3f} in both, log-probabilities "
            f"within {error:.1e}; {seconds:.1f} s, {statistics.median(ratios):.2f} times the harness's speed"
        )


if __name__ == "__main__":
    main()
