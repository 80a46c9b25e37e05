"""Checks a fine-tuning record: a prompt with its completion, or a list of messages."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from mdlm_megatron.data.records import checked_text, find_field, no_field
from mdlm_megatron.errors import one_of
from mdlm_megatron.textfile import BadRecord

Message = dict[str, Any]

# Any other is refused: an assistant under another name would go untrained without a word.
_ROLES = ("system", "developer", "user", "assistant", "tool", "function", "ipython")


@dataclass(frozen=True)
class Conversation:
    """`json` has `prompt` and `completion`; or `messages`, `tools`, and the turns to train on as `answers`.

    Conversations with the same `opening` may share examples, so they go to the same split.
    """

    place: str
    json: str
    opening: str


def is_conversation(record: Mapping[str, Any], prompt_key: str, completion_key: str) -> bool:
    return bool(
        find_field(record, "messages") or (find_field(record, prompt_key) and find_field(record, completion_key))
    )


def read_conversation(
    record: Mapping[str, Any], place: str, prompt_key: str, completion_key: str
) -> Conversation | None:
    """None if it has nothing to train on."""
    if not is_conversation(record, prompt_key, completion_key):
        what = f"'messages', nor {prompt_key!r} and {completion_key!r}; see --prompt-key and --completion-key"
        raise no_field(record, place, what)
    listed, prompt, completion = (_get(record, name) for name in ("messages", prompt_key, completion_key))
    if listed:
        return _chat(read_messages(listed, place), 0, read_tools(record, place), place)
    if isinstance(prompt, list) and isinstance(completion, list):
        return _chat(read_messages(prompt + completion, place), len(prompt), read_tools(record, place), place)
    prompt = checked_text("" if prompt is None else prompt, prompt_key, place)
    completion = checked_text("" if completion is None else completion, completion_key, place)
    if not completion.strip():
        return None
    pair = json.dumps({"prompt": prompt, "completion": completion}, ensure_ascii=False)
    return Conversation(place, pair, prompt.strip() or completion)


def read_messages(listed: Any, place: str) -> list[Message]:
    return [_message(item, f"{place}, message {n}") for n, item in enumerate(_list(listed, "messages", place), 1)]


def read_tools(record: Mapping[str, Any], place: str) -> list[Any] | None:
    tools = _get(record, "tools")
    if not tools:
        return None
    tools = _plain(_list(tools, "tools", place), "tools", place)
    return [{k: v for k, v in tool.items() if v is not None} if isinstance(tool, dict) else tool for tool in tools]


def _chat(messages: list[Message], first: int, tools: list[Any] | None, place: str) -> Conversation | None:
    answers = [
        turn
        for turn, message in enumerate(messages)
        if turn >= first and message["role"] == "assistant" and message.get("weight") != 0
        if message["content"].strip() or message.get("tool_calls")
    ]
    if not answers:
        return None
    opening = next((message for message in messages if message["role"] == "user"), messages[0])["content"]
    chat = json.dumps({"messages": messages, "tools": tools, "answers": answers}, ensure_ascii=False)
    return Conversation(place, chat, opening.strip())


def _get(record: Mapping[str, Any], name: str) -> Any:
    return record[key] if (key := find_field(record, name)) else None


def _list(value: Any, name: str, place: str) -> list[Any]:
    if isinstance(value, str):  # as in a cell of a table
        try:
            value = json.loads(value, strict=False)
        except (ValueError, RecursionError):
            raise BadRecord(f"{place}: {name!r} holds text that is not JSON, and no list", "bad messages") from None
    if not isinstance(value, list):
        raise BadRecord(f"{place}: {name!r} holds a {type(value).__name__}, not a list", "bad messages")
    return value


def _message(item: Any, place: str) -> Message:
    if not isinstance(item, Mapping):
        raise BadRecord(f"{place}: expected an object with 'role' and 'content'", "bad messages")
    role_key, content_key = find_field(item, "role"), find_field(item, "content")
    if not role_key or not (content_key or item.get("tool_calls")):
        raise no_field(item, place, "'content'" if role_key else "'role'")
    if (role := checked_text(item[role_key], role_key, place).strip().lower()) not in _ROLES:
        raise BadRecord(f"{place}: the role {role[:40]!r} is unknown; use {one_of(_ROLES)}", "bad messages")
    content = item[content_key] if content_key else None
    if isinstance(content, list):
        if not all(isinstance(part, Mapping) and part.get("type") == "text" for part in content):
            raise BadRecord(f"{place}: the content has a part whose type is not 'text'", "bad messages")
        content = "".join(checked_text(part.get("text"), "text", place) for part in content)
    # Parquet gives each message every field that any has.
    rest = {key: value for key, value in item.items() if value is not None and key not in (role_key, content_key)}
    message = {"role": role, "content": checked_text("" if content is None else content, "content", place)}
    return message | _plain(rest, "messages", place) if rest else message


def _plain(value: Any, name: str, place: str) -> Any:
    """As JSON holds it."""
    return json.loads(checked_text(json.dumps(value, ensure_ascii=False, default=str), name, place))
