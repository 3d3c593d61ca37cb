"""Reads a run's event files with TensorBoard's own reader, after a rollback, and compares them with metrics.jsonl.

usage: python tensorboard_events.py ASHLOOM TEXT
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

with tempfile.TemporaryDirectory() as run:
    sizes = "--model llama-tiny --steps 140 --batch 1 --seq-len 8 --set data.validation=0.1 --set eval.every=50"
    train = [sys.argv[1], "train", "--data", sys.argv[2], "--out", run, *sizes.split(), "--save-every", "50"]
    subprocess.run([*train, "--stop-after", "120"], check=True, capture_output=True)
    rollback = ["--resume-from", f"{run}/checkpoints/step-00000050", "--lr", "0.003", "--allow-change"]
    subprocess.run([*train, *rollback], check=True, capture_output=True)

    lines = [json.loads(line) for line in Path(run, "metrics.jsonl").read_text().splitlines()]
    # TensorBoard's default reader purges nothing when a run restarts, so this one must not either.
    events = EventAccumulator(f"{run}/tensorboard", purge_orphaned_data=False).Reload()
    tags = {tag for line in lines for tag in line} - {"step"}
    assert set(events.Tags()["scalars"]) == tags and len(lines) == 140
    for tag in tags:
        expected = [(line["step"], numpy.float32(line[tag])) for line in lines if tag in line]
        assert [(event.step, event.value) for event in events.Scalars(tag)] == expected, tag
    print(f"TensorBoard reads each step once, with {', '.join(sorted(tags))}")
