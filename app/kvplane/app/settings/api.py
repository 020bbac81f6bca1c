"""How a node answers: its names, its sampling defaults and its chat template."""

from dataclasses import replace
from typing import Any

from kvplane.app.settings.flags import flag, group, settings
from kvplane.app.settings.images import MEDIA_HOST
from kvplane.app.settings.kinds import (
    JSON_OBJECT,
    SIZE,
    SWITCH,
    one_of,
    several,
    text,
    whole_number,
)
from kvplane.dataplane.frontend.settings import ApiSettings
from kvplane.dataplane.text.thought_formats import REASONING_PARSERS
from kvplane.dataplane.text.tool_formats import TOOL_PARSERS


@settings
class ApiOptions:
    """`api_settings_for` completes `base` from the other fields and the model's files."""

    served_model_name: tuple[str, ...] = flag(
        several(text("NAME")),
        "the names that clients may use; responses have the first (default: MODEL)",
        default=(),
    )
    generation_config: str = flag(
        text("FOLDER"),
        "where generation_config.json gives the sampling defaults: auto for the model's folder, "
        "or vllm for none",
        default="auto",
    )
    override_generation_config: dict[str, Any] | None = flag(
        JSON_OBJECT, 'defaults that go over those, such as {"temperature": 0.5}'
    )
    chat_template: str | None = flag(
        text("FILE"), "Jinja, in a file or inline (default: the model's)"
    )
    base: ApiSettings = group(
        ApiSettings,
        template_kwargs=flag(
            JSON_OBJECT,
            'variables for the template, such as {"enable_thinking": false}',
            name="--default-chat-template-kwargs",
        ),
        tool_call_parser=flag(
            one_of(*TOOL_PARSERS),
            "the form of the model's tool calls (default: the chat template's)",
        ),
        reasoning_parser=flag(
            one_of(*sorted(REASONING_PARSERS)),
            "the form of the model's thoughts, which then go in `reasoning` and not in `content`",
        ),
        max_logprobs=flag(
            whole_number(0), "the most alternatives that a request may ask for with each token"
        ),
        share_prefix_cache=flag(SWITCH, "let tenants reuse each other's prefixes"),
        allowed_media_domains=flag(
            several(MEDIA_HOST), "the hosts that images may be fetched from (default: none)"
        ),
        image_memory=flag(
            replace(SIZE, valid=bool),
            "what a tenant's requests in one class may hold for their images",
            default="2GiB",
        ),
    )
