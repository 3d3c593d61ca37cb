"""Times the `tokenizers` package's batch encoding of a JSON Lines file's `text`.

usage: python batch_encode.py TOKENIZER.json FILE.jsonl

Only the encoding is timed: no reading, parsing or writing. It is the faster kind, which finds no offsets.
"""

import itertools
import json
import sys
import time
from pathlib import Path

from tokenizers import Tokenizer

tokenizer, seconds, tokens = Tokenizer.from_file(sys.argv[1]), 0.0, 0
with Path(sys.argv[2]).open() as lines:
    while batch := [json.loads(line)["text"] for line in itertools.islice(lines, 1000)]:
        start = time.perf_counter()
        encoded = tokenizer.encode_batch_fast(batch)
        seconds += time.perf_counter() - start
        tokens += sum(len(one) + 1 for one in encoded)
print(json.dumps({"seconds": seconds, "tokens": tokens}))
