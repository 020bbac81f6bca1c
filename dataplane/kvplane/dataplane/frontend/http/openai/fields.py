"""The fields of OpenAI's specification and vLLM's request classes that the bodies do not honour."""

from kvplane.dataplane.frontend.http.openai.parsing import Unsupported

HARMLESS = frozenset(
    {
        # Labels, and what a provider keeps
        "metadata",
        "safety_identifier",
        "session_id",
        "store",
        "user",
        # Hints that change only the speed
        "cache_prompt",
        "guided_decoding_backend",
        "prediction",
        "prompt_cache_key",
        "prompt_cache_options",
        "prompt_cache_retention",
        "stream_interval",
        # Options of what kvplane does not do: beams, video, extensions and vLLM's /render
        "length_penalty",
        "media_io_kwargs",
        "mm_payload",
        "mm_processor_kwargs",  # a chat with images refuses it
        "return_mm_kwargs",
        "return_token_offsets",
        "routed_experts_prompt_start",
        "vllm_xargs",
        # Only vLLM's own detokenizer adds such spaces
        "spaces_between_special_tokens",
    }
)

_UNSUPPORTED = {
    "ec_transfer_params": Unsupported(neutral=({},)),
    "kv_transfer_params": Unsupported(neutral=({},)),
    "logprob_token_ids": Unsupported("Ask for the likeliest tokens' logprobs.", neutral=([],)),
    "repetition_detection": Unsupported("Use repetition_penalty.", neutral=({},)),
    "return_weight_versions": Unsupported(neutral=(False,)),
    "truncation_side": Unsupported("A prompt is cut on the left.", neutral=("left",)),
    "use_beam_search": Unsupported("Use n.", neutral=(False,)),
    "watermarking": Unsupported(neutral=(False,)),
}

UNSUPPORTED_IN_COMPLETIONS = _UNSUPPORTED | {
    "prompt_embeds": Unsupported("Send text or token ids.", neutral=([],)),
    "suffix": Unsupported("Write the model's fill-in tokens in the prompt.", neutral=("",)),
    "thinking_token_budget": Unsupported("Use /v1/chat/completions.", neutral=(-1,)),
}

UNSUPPORTED_IN_CHAT = _UNSUPPORTED | {
    "audio": Unsupported("The output is text."),
    "chat_template": Unsupported("Start the node with --chat-template.", neutral=("",)),
    "function_call": Unsupported("Use tool_choice.", neutral=("none", "auto")),
    "functions": Unsupported("Use tools.", neutral=([],)),
    "modalities": Unsupported("The output is text.", neutral=(["text"], [])),
    "moderation": Unsupported(),
    "return_prompt_text": Unsupported("Use return_token_ids and /detokenize.", neutral=(False,)),
    "web_search_options": Unsupported("Offer a search function in tools."),
}
