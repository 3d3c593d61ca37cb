"""Checks that PEFT, with an exported adapter on the base that it names, agrees with the merged export.

usage: python merged_adapter.py ADAPTER MERGED
"""

import sys

import torch
from peft import AutoPeftModelForCausalLM
from transformers import AutoModelForCausalLM, AutoTokenizer

adapter, merged = sys.argv[1:]
ids = AutoTokenizer.from_pretrained(merged)("Q: What is a treadle?\nA:", return_tensors="pt").input_ids
adapted = AutoPeftModelForCausalLM.from_pretrained(adapter, dtype=torch.float32)
with torch.no_grad():
    expected = adapted(ids).logits
    with adapted.disable_adapter():
        change = (expected - adapted(ids).logits).norm()
    error = (AutoModelForCausalLM.from_pretrained(merged)(ids).logits - expected).norm()
assert error < 1e-3 * change, (error, change)
print(f"ok: the merged model differs from PEFT's by {error / change:.1e} of what the adapters change")
