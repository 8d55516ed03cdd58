"""MLC's conversation templates. A model's own is recognised by its markers, since its Jinja code is never run."""

import re
from typing import Any, NamedTuple

from dryfit._base.errors import WorkloadError, suggest


class Conversation(NamedTuple):
    """A chat format. The prompt is the system text, then role + after_role + message + separator for each turn."""

    marker: str
    system: str
    user: str
    assistant: str
    after_role: str
    separators: tuple[str, ...]  # after the user's turn, and after the assistant's if that differs
    stop: tuple[str, ...]
    starts_with_bos: bool = True
    system_holds_first_role: bool = False


_HEADER = "<|start_header_id|>{}<|end_header_id|>"
PLAIN = "LM"
CONVERSATIONS = {
    "chatml": Conversation(
        "<|im_start|>",
        "<|im_start|>system\n{system_message}<|im_end|>\n",
        "<|im_start|>user",
        "<|im_start|>assistant",
        "\n",
        ("<|im_end|>\n",),
        ("<|im_end|>",),
        starts_with_bos=False,
    ),
    "llama-3": Conversation(
        "<|start_header_id|>",
        _HEADER.format("system") + "\n\n{system_message}<|eot_id|>",
        _HEADER.format("user"),
        _HEADER.format("assistant"),
        "\n\n",
        ("<|eot_id|>",),
        ("<|eot_id|>", "<|end_of_text|>"),
    ),
    "llama-2": Conversation(
        "<<SYS>>",
        "[INST] <<SYS>>\n{system_message}\n<</SYS>>\n\n",
        "<s>[INST]",
        "[/INST]",
        " ",
        (" ", " </s>"),
        ("[INST]",),
        system_holds_first_role=True,
    ),
    "phi-3": Conversation(
        "<|end|>",
        "<|system|>\n{system_message}<|end|>\n",
        "<|user|>",
        "<|assistant|>",
        "\n",
        ("<|end|>\n",),
        ("<|end|>", "<|endoftext|>"),
    ),
    "zephyr": Conversation(
        "<|user|>", "<|system|>\n{system_message}</s>\n", "<|user|>", "<|assistant|>", "\n", ("</s>\n",), ("</s>",)
    ),
    PLAIN: Conversation("", "{system_message}", "", "", "", ("",), ()),
}


def check_conversation(name: str | None) -> None:
    if name is not None and name not in CONVERSATIONS:
        nearest = suggest(str(name), CONVERSATIONS)
        raise WorkloadError(f"--conv-template cannot be {name!r}.{nearest} There are {', '.join(CONVERSATIONS)}.")


def recognise(chat_template: str) -> str:
    return next(name for name, conversation in CONVERSATIONS.items() if conversation.marker in chat_template)


def conv_template(name: str, chat_template: str, bos_token_ids: list[int], stop_token_ids: list[int]) -> dict[str, Any]:
    conversation = CONVERSATIONS[name]
    prefix_token_ids = bos_token_ids if conversation.starts_with_bos else []
    return {
        "name": name,
        "system_template": conversation.system,
        "system_message": "" if name == PLAIN else _system_message(conversation, chat_template),
        "system_prefix_token_ids": prefix_token_ids or None,
        "add_role_after_system_message": not conversation.system_holds_first_role,
        "roles": {"user": conversation.user, "assistant": conversation.assistant},
        "role_templates": {role: f"{{{role}_message}}" for role in ("user", "assistant", "tool")},
        "messages": [],
        "seps": list(conversation.separators),
        "role_content_sep": conversation.after_role,
        "role_empty_sep": conversation.after_role,
        "stop_str": list(conversation.stop),
        "stop_token_ids": stop_token_ids,
        "function_string": "",
        "use_function_calling": False,
    }


def _system_message(conversation: Conversation, chat_template: str) -> str:
    """Return the default system message in the model's template, or a generic one."""
    before, after = map(re.escape, conversation.system.split("{system_message}"))
    found = re.search(rf"{before}([^<{{}}+~]{{1,2000}}){after}", chat_template.replace("\\n", "\n"))
    return found[1] if found else "You are a helpful assistant."
