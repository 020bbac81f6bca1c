"""A tiny random model of any architecture in transformers, and a check of kvplane against it."""

import copy
import dataclasses
import random

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText
from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES

from kvplane.dataplane.protocol.sampling import SamplingParams
from kvplane.dataplane.runner.model_runner import ModelRunner
from support.world import World

VOCABULARY = 320
WINDOW = 12
MOST_PARAMETERS = 30_000_000

_SIZES = {
    VOCABULARY: "vocab_size vocab_size_per_layer_input decoder_vocab_size unpadded_vocab_size"
    " encoder_hash_byte_group_vocab ngram_vocab_size_base shape_vocab_size",
    512: "max_position_embeddings n_positions n_ctx max_seq_len original_max_position_embeddings",
    96: "intermediate_size intermediate_size_mlp dense_intermediate_size ffn_dim ffn_hidden_size"
    " first_dense_intermediate_size mlp_only_intermediate_size decoder_ffn_dim encoder_ffn_dim"
    " dff dim_ff d_inner",
    64: "hidden_size d_model n_embd emb_dim embedding_dim embedding_size word_embed_proj_dim"
    " attention_hidden_size lru_width input_embedding_size output_embedding_size embed_dim"
    " out_hidden_size ple_embed_dim backbone_hidden_size hidden_size_global",
    32: "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size"
    " shared_experts_intermediate_size moe_shared_expert_intermediate_size expert_ffn_hidden_size"
    " kv_lora_rank q_lora_rank o_lora_rank global_head_dim router_hidden_size",
    16: "head_dim swa_head_dim kv_channels d_head dim_head qk_nope_head_dim index_head_dim"
    " linear_head_dim linear_key_head_dim linear_value_head_dim mamba_d_state ssm_state_size"
    " state_size mamba_d_head mamba_head_dim hidden_size_per_layer_input mamba_chunk_size"
    " chunk_size indexer_head_dim v_head_dim",
    WINDOW: "sliding_window sliding_window_size attention_chunk_size attention_window_size"
    " window_size local_attention keep_window_size index_topk floor_scale",
    8: "num_experts num_local_experts n_routed_experts moe_num_experts zero_expert_num"
    " qk_rope_head_dim rotary_dim mamba_n_heads mamba_num_heads",
    4: "num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers num_blocks"
    " num_attention_heads n_head n_heads num_heads attention_heads decoder_attention_heads"
    " encoder_attention_heads swa_num_attention_heads linear_num_value_heads linear_num_heads",
    2: "num_key_value_heads swa_num_key_value_heads linear_num_key_heads num_experts_per_tok"
    " num_experts_per_token moe_k moe_topk n_group n_groups num_expert_group max_window_layers"
    " depth num_layers_per_stack n_input_layers n_recurrent_layers n_output_layers",
    1: "topk_group first_k_dense_replace",
    0: "num_kv_shared_layers",
}
_MOST = {name: size for size, names in _SIZES.items() for name in names.split()}
"""No field of a config is left larger than this."""

_MIXED = ["sliding_attention", "full_attention"] * 2
_SHARED_KV = {"layer_types": _MIXED, "num_kv_shared_layers": 2}
_LINEAR = {"layer_types": ["linear_attention", "full_attention"] * 2}
_CONVOLVED = {"layer_types": ["conv", "full_attention"] * 2}
_ROUTED = {"n_routed_experts": 8, "n_shared_experts": 1, "num_experts_per_tok": 2}
_ROPE = {"rope_type": "default", "rope_theta": 1e4}
_INDEXER = {"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 16}
_PECULIAR = {
    "bailing_hybrid": _LINEAR,
    "bamba": {"attn_layer_indices": [1, 3]},
    "blenderbot": {"encoder_layers": 4},
    "cohere_compass_text": {
        "rope_parameters": {"full_attention": _ROPE | {"mrope_section": [3, 3, 2]}}
    },
    "dbrx": {
        "attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0},
        "ffn_config": {"hidden_size": 64, "ffn_hidden_size": 96},
    },
    "deepseek_v2": _ROUTED,
    "dory": {"n_input_layers": 1, "n_output_layers": 1},
    "dots1": _ROUTED,
    "emu3": {
        "vocabulary_map": {"<image>": VOCABULARY - 1},
        "vq_config": {"base_channels": 32, "channel_multiplier": [1, 1], "hidden_size": 32},
    },
    "falcon_h1": {"mamba_d_ssm": 128, "mamba_d_head": 16},
    "gemma2": {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0},
    "gemma3n_text": _SHARED_KV | {"activation_sparsity_pattern": [0.95, 0.0, 0.0, 0.0]},
    "gemma4_text": _SHARED_KV | {"global_head_dim": 32},
    "gemma4_unified_text": {"global_head_dim": 32},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "granitemoehybrid": _LINEAR,
    "hrm_text": {"num_layers_per_stack": None, "num_hidden_layers": 1},
    "hunyuan_v1_dense": {"head_dim": 16},
    "hunyuan_v1_moe": {"head_dim": 16},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kimi_linear": _LINEAR,
    "kolibri1_1": {"index_num_heads": 1, "num_hidden_layers": 5},
    "lfm2": _CONVOLVED,
    "lfm2_moe": _CONVOLVED,
    "longcat_flash": {"head_dim": 8, "num_layers": 2},
    "mamba2": {"num_heads": 8},
    "minimax_m3_vl_text": {
        "layer_types": ["full_attention", "indexed_attention"] * 2,
        "index_n_heads": 2,
    },
    "ministral": {"head_dim": 16, "layer_types": _MIXED},
    "nemotron": {"num_key_value_heads": 2},
    "qwen4_exp_text": _INDEXER | {"indexer_budget": 8, "indexer_compress_ratio": 2},
    "reformer": {"axial_pos_embds": False},
    "xlstm": {"qk_dim_factor": 1.0},
    "xmod": {"default_language": "en_XX"},
    "zamba2": {"layers_block_type": ["linear_attention", "hybrid"] * 2},
}
"""Fields that the sizes above cannot give, and traits that the defaults leave out."""


def tiny_config(model_type, **overrides):
    fields = _shrunk(AutoConfig.for_model(model_type)) | overrides
    return AutoConfig.for_model(model_type, **copy.deepcopy(fields))


def _shrunk(config):
    defaults = {field.name: vars(config).get(field.name) for field in dataclasses.fields(config)}
    fields = {}
    for name, value in defaults.items():
        if name in config.sub_configs and value is not None:
            fields[name] = {"model_type": value.model_type} | _shrunk(value)
        elif name in _MOST and type(value) is int:
            fields[name] = min(value, _MOST[name])
        elif name.endswith(("_token_id", "_token_index")) and value is not None:
            fields[name] = 0 if name.startswith(("pad", "bos", "eos")) else VOCABULARY - 1
        elif name == "is_decoder":
            fields[name] = True
    if defaults.get("kv_lora_rank"):  # Latent attention has a KV head for each query head.
        fields["num_key_value_heads"] = fields["num_attention_heads"]
        fields.pop("head_dim", None)
        fields.pop("qk_head_dim", None)
    return fields | _PECULIAR.get(config.model_type, {})


def auto_class(model_type):
    sees = model_type in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES and "text" not in model_type
    return AutoModelForImageTextToText if sees else AutoModelForCausalLM


def build(folder, model_type, **overrides):
    """Save it in `folder`, and return it with its own eager attention."""
    config = tiny_config(model_type, **overrides)
    with torch.device("meta"):
        size = auto_class(model_type).from_config(copy.deepcopy(config)).num_parameters()
    assert size < MOST_PARAMETERS, f"it still has {size:,} parameters"
    model = auto_class(model_type).from_config(config, attn_implementation="eager").eval()
    generator = torch.Generator().manual_seed(0)
    for name, parameter in model.named_parameters():
        noise = torch.randn(parameter.shape, generator=generator)
        if noise.dim() > 1:  # Sharp attention makes every token depend on its context.
            gain = 1.5 if "q_proj" in name or "k_proj" in name else 1.0
            parameter.data = noise * gain / parameter.shape[1] ** 0.5
        elif parameter.any() and parameter.min() == parameter.max():  # a scale
            parameter.data *= 1 + 0.2 * noise
        else:
            parameter.data = 0.3 * noise
    with torch.no_grad():
        assert model(input_ids=torch.tensor(PROMPTS[-1:])).logits.isfinite().all()
    model.save_pretrained(folder)
    return model


BLOCK_SIZE = 4
CHUNK = 19
PROMPTS = [random.Random(n).choices(range(3, 250), k=n) for n in (7 * WINDOW + 2, 31, 2)]


class _Recording(ModelRunner):
    def logits(self, batch):
        logits = super().logits(batch)
        rows = zip(batch.starts, batch.lengths, batch.sampling, strict=True)
        positions = [start + length - 1 for start, length, how in rows if how is not None]
        self.seen += zip(positions, logits.clone(), strict=True)
        return logits


def world_of(folder, options=None, **settings):
    """The real engine, ledger and runner, which keeps the logits that it samples from."""
    runner = _Recording(folder, device="cpu", block_size=BLOCK_SIZE, **options or {})
    runner.seen = []
    blocks = 4 * runner.footprint.blocks(len(PROMPTS[0]) + 20, CHUNK)
    runner.allocate(blocks)
    assert runner.allocate_swap(0.01) >= settings.get("swap_blocks", 0)
    limits = {"block_size": BLOCK_SIZE, "kv_blocks": blocks, "max_num_batched_tokens": CHUNK}
    return World(model=runner, **limits | settings)


def submit(world, prompt, tokens=4, **fields):
    return world.submit(prompt, tokens, sampling=SamplingParams(seed=len(prompt)), **fields)


def run_batched_chunked_and_cached(world):
    first, *_ = [submit(world, prompt) for prompt in PROMPTS]
    world.drain()
    follow_up = submit(world, [*first.account.tokens, 7, 8], tokens=2)
    world.drain()
    assert follow_up.cached_tokens > 7 * WINDOW


def largest_error(model, world):
    """Of any sampled row of logits from a plain run of its request, in their spread."""
    seen = world.model.seen
    with torch.no_grad():
        texts = [torch.tensor([list(request.account.tokens)]) for request in world.requests]
        plain = [model(input_ids=text).logits[0, :, : world.model.vocab_size] for text in texts]
    errors = [
        min((each[at] - ours).abs().max() / each[at].std() for each in plain if at < len(each))
        for at, ours in seen
    ]
    return float(torch.stack(errors).max())
