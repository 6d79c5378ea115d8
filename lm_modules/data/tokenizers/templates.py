"""The chat templates that are built in. They are Jinja, so that an export can carry them."""

from typing import Any

# Reasoning and calls are tagged as Hermes and Qwen tag them.
_ANSWER = (
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{{ '\\n' }}{% endif %}{{ m.content or '' }}"
    "{% for call in m.tool_calls or [] %}{{ '\\n' if m.content or not loop.first else '' }}<tool_call>\n"
    "{{ {'name': call.function.name, 'arguments': call.function.arguments} | tojson }}\n</tool_call>{% endfor %}"
)
_TOOLS = "{% if tools %}System: Tools: {{ tools | tojson }}{{ '\\n\\n' }}{% endif %}"

# For a tokenizer without a template. An answer ends with the end token, or else like any other turn.
PLAIN_CHAT = (
    _TOOLS + "{% for m in messages %}{{ m.role | capitalize }}: "
    "{% if m.role == 'assistant' %}" + _ANSWER + "{{ eos_token or '\\n\\n' }}"
    "{% else %}{{ m.content }}{{ '\\n\\n' }}{% endif %}"
    "{% endfor %}{% if add_generation_prompt %}Assistant:{% endif %}"
)

# RWKV's. A blank line joins the turns, so only an answer may hold one. A tool speaks as the user, where a reply stops.
RWKV_CHAT = (
    _TOOLS + "{% for m in messages %}{{ '' if loop.first else '\\n\\n' }}"
    "{% if m.role == 'assistant' %}Assistant: " + _ANSWER + "{% else %}"
    "{{ 'System' if m.role in ('system', 'developer') else 'User' }}: "
    "{{ '<tool_response>\\n' if m.role == 'tool' else '' }}"
    "{% for line in m.content.strip().replace('\\r\\n', '\\n').split('\\n') if line.strip() %}"
    "{{ '' if loop.first else '\\n' }}{{ line }}{% endfor %}"
    "{{ '\\n</tool_response>' if m.role == 'tool' else '' }}"
    "{% endif %}{% endfor %}{% if add_generation_prompt %}{{ '\\n\\n' if messages else '' }}Assistant:{% endif %}"
)


def named_template(config: dict[str, Any], name: str = "default") -> str | None:
    """A template of a `tokenizer_config.json`, which has one, or a list of them by name."""
    templates = config.get("chat_template")
    if isinstance(templates, list):
        return next((entry["template"] for entry in templates if entry["name"] == name), None)
    return templates if name == "default" else None
