"""Records what transformers makes of some conversations under every chat template that TRL ships.

usage: python chat_templates.py TOKENIZER.json CASES.json

The test `every_template_of_trl_gives_what_transformers_does` then compares Ashloom with the cases.
"""

import importlib.util
import json
import re
import sys
from datetime import datetime
from pathlib import Path
from typing import Any
from unittest import mock

import jinja2
import tokenizers
from transformers import PreTrainedTokenizerFast
from transformers.utils import chat_template_utils

SPECIAL_TOKENS = {"bos_token": "<s>", "eos_token": "</s>"}
QUESTIONS = [
    {"role": "user", "content": "Question one: café <b>?"},
    {"role": "assistant", "content": "Answer one."},
    {"role": "user", "content": "Question two?"},
    {"role": "assistant", "content": "Answer two.\nOn two lines."},
]
PARAMETERS = {
    "type": "object",
    "properties": {
        "city": {"type": "string", "description": "A city, such as Zürich."},
        "days": {"type": "integer", "description": "How far ahead."},
    },
    "required": ["city"],
}
TOOL = {"name": "weather", "description": "Gives the <forecast>.", "parameters": PARAMETERS}
CALL = {"name": "weather", "arguments": {"days": 2, "city": "Zürich"}}
RECORDS: dict[str, dict[str, Any]] = {
    "plain": {"messages": QUESTIONS},
    "system": {"messages": [{"role": "system", "content": "Be brief."}, *QUESTIONS]},
    "reasoning": {"messages": [*QUESTIONS[:3], {**QUESTIONS[3], "reasoning_content": "Think first."}]},
    "tools": {
        "messages": [
            QUESTIONS[0],
            {
                "role": "assistant",
                "content": "",
                "tool_calls": [{"id": "call12345", "type": "function", "function": CALL}],
            },
            {"role": "tool", "name": "weather", "tool_call_id": "call12345", "content": "Result: rain"},
            *QUESTIONS[1:],
        ],
        "tools": [{"type": "function", "function": TOOL}],
    },
}


def case(tokenizer: Any, template: str, record: dict[str, Any]) -> dict[str, Any] | None:
    """The ids of a conversation, and its mask if the template marks one. None if transformers refuses it."""
    is_marked = re.search(r"\{%-?\s*generation\s*-?%\}", template) is not None
    options = {"tools": record.get("tools"), "chat_template": template, "return_assistant_tokens_mask": is_marked}
    try:
        result = tokenizer.apply_chat_template(record["messages"], **options)
        if "Answer two" not in tokenizer.decode(result["input_ids"]):
            # Templates for images drop content that is not a list of parts, and Ashloom gives them parts.
            in_parts = [{**each, "content": [{"type": "text", "text": each["content"]}]} for each in record["messages"]]
            result = tokenizer.apply_chat_template(in_parts, **options)
    except (jinja2.TemplateError, TypeError):
        return None
    return {"record": json.dumps(record), "ids": result["input_ids"], "mask": result.get("assistant_masks")}


def main() -> None:
    tokenizer = PreTrainedTokenizerFast(tokenizer_file=sys.argv[1], **SPECIAL_TOKENS)
    tokenizer.backend_tokenizer.decoder = tokenizers.decoders.ByteLevel()
    trl = importlib.util.find_spec("trl")
    assert trl is not None and trl.origin is not None, "install trl"

    cases = []
    for path in sorted(Path(trl.origin).with_name("chat_templates").glob("*.jinja")):
        template = path.read_text()
        for kind, record in RECORDS.items():
            if found := case(tokenizer, template, record):
                cases.append({"name": f"{path.stem}, {kind}", "template": template, **found})
    contents = {"tokenizer": tokenizer.backend_tokenizer.to_str(), "settings": SPECIAL_TOKENS, "cases": cases}
    Path(sys.argv[2]).write_text(json.dumps(contents))
    print(f"{len(cases)} cases, {sum(case['mask'] is not None for case in cases)} of them with a mask")


# Ashloom gives templates a fixed date.
with mock.patch.object(chat_template_utils, "datetime", mock.Mock(now=lambda: datetime(2024, 7, 26))):
    main()
