"""`/tokenize` and `/detokenize`, in vLLM's shapes."""

from kvplane.dataplane.frontend.engine_client import EngineClient
from kvplane.dataplane.frontend.errors import invalid
from kvplane.dataplane.frontend.http.openai.chat import Conversation, Messages
from kvplane.dataplane.frontend.http.openai.parsing import Body, List
from kvplane.dataplane.frontend.http.upload import Upload
from kvplane.dataplane.frontend.prompts import ALWAYS_COUNTED
from kvplane.dataplane.frontend.request import Json, Prompt
from kvplane.dataplane.frontend.validation import check_model, check_token_ids
from kvplane.dataplane.text.tool_formats import ToolStyle


class TokenizeBody(Conversation):
    prompt: str | None = None
    messages: Messages | None = None
    add_special_tokens: bool | None = None
    return_token_strs: bool | None = None


class DetokenizeBody(Body):
    tokens: List[int]


async def tokenize(
    engine: EngineClient, upload: Upload, style: ToolStyle, body: TokenizeBody
) -> Json:
    builder = upload.intake.builder
    check_model(body.model, engine.model_names)
    prompt: Prompt
    if body.prompt is not None and body.messages is None:
        prompt = body.prompt
    elif body.messages is not None and body.prompt is None:
        prompt = body.chat(body.messages, body.tools or [], style)
    else:
        raise invalid("prompt", "Give either prompt or messages.")
    encoded = await builder.prompts.tokens(upload.ticket, prompt, body.add_special_tokens)
    tokens = encoded.tolist()
    answer: Json = {
        "count": len(tokens),
        "max_model_len": builder.ready.max_model_len,
        "tokens": tokens,
    }
    if body.return_token_strs:
        answer["token_strs"] = await engine.preparer.run(
            upload.ticket,
            "tokenizing",
            len(tokens),
            lambda: [engine.tokenizer.piece(token) for token in tokens],
        )
    return answer


async def detokenize(engine: EngineClient, upload: Upload, body: DetokenizeBody) -> Json:
    builder = upload.intake.builder
    check_model(body.model, engine.model_names)
    most = max(builder.ready.max_model_len, ALWAYS_COUNTED)
    if len(body.tokens) > most:
        raise invalid("tokens", f"There are {len(body.tokens)} tokens. Send up to {most} at once.")
    check_token_ids("tokens", body.tokens, builder.ready.vocab_size)
    text = await engine.preparer.run(
        upload.ticket,
        "tokenizing",
        len(body.tokens),
        lambda: engine.tokenizer.decode_long(body.tokens, skip_special_tokens=False),
    )
    return {"prompt": text}
