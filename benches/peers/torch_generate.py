"""Greedy tokens per second of transformers in f32, after the first token, as one JSON line.

usage: torch_generate.py MODEL PROMPT TOKENS BATCH
"""

import json
import sys
import time

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer


class Clock:
    """A streamer that notes when the prompt, and then each token, is there."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, _: torch.Tensor) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


name, prompt, tokens, batch = sys.argv[1:]
model, clock = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32), Clock()
inputs = AutoTokenizer.from_pretrained(name)([prompt] * int(batch), return_tensors="pt")
model.generate(**inputs, max_new_tokens=int(tokens), do_sample=False, streamer=clock)
steps_per_second = (len(clock.times) - 2) / (clock.times[-1] - clock.times[1])
print(json.dumps({"tokens_per_second": int(batch) * steps_per_second}))
