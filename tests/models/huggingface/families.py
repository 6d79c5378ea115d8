"""A tiny config for each of transformers' causal families."""

import dataclasses

import torch
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from lm_modules.models.huggingface.config import has_multimodal_class, own_config_class

VOCAB = 67
FAMILIES = sorted({*MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, "mistral3", "lfm2_vl", "qwen3_vl"})

# Each value, with the names that families have for it.
_SIZES = {
    VOCAB: "vocab_size vocab_size_per_layer_input unpadded_vocab_size",
    64: "max_position_embeddings n_positions context_length max_seq_len",
    32: """hidden_size n_embd d_model embed_dim embedding_size emb_dim embedding_dim word_embed_proj_dim lru_width
        attention_hidden_size out_hidden_size projection_dim output_proj_dims input_embedding_size
        output_embedding_size hidden_dim""",
    24: """intermediate_size ffn_dim n_inner dff decoder_ffn_dim encoder_ffn_dim ffn_hidden_size d_inner
        intermediate_size_mlp dense_intermediate_size prefix_dense_intermediate_size""",
    16: """head_dim global_head_dim kv_channels dim_head moe_intermediate_size shared_expert_intermediate_size
        shared_intermediate_size expert_ffn_hidden_size moe_shared_expert_intermediate_size kv_lora_rank q_lora_rank
        o_lora_rank v_head_dim index_head_dim linear_key_head_dim linear_value_head_dim linear_head_dim
        attention_head_dim swa_head_dim num_position_embeddings""",
    8: """qk_rope_head_dim qk_nope_head_dim rotary_dim mamba_d_state state_size ssm_state_size laurel_rank
        hidden_size_per_layer_input mamba_chunk_size chunk_size time_step_rank mamba_dt_rank adapter_rank""",
    6: "sliding_window attention_window_size sliding_window_size window_size",
    4: "num_experts num_local_experts n_routed_experts moe_num_experts zero_expert_num",
    2: """num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers depth num_blocks
        num_attention_heads n_head n_heads num_heads decoder_attention_heads encoder_attention_heads attention_heads
        num_key_value_heads kv_n_heads num_kv_heads num_experts_per_tok moe_topk moe_k moe_top_k top_k_experts
        linear_num_key_heads linear_num_value_heads linear_num_heads index_n_heads o_groups swa_num_attention_heads
        swa_num_key_value_heads full_attention_interval sliding_window_pattern""",
    1: "n_group topk_group first_k_dense_replace num_dense_layers mamba_n_groups n_groups",
    0: "num_kv_shared_layers",
}
_SMALL = {name: value for value, names in _SIZES.items() for name in names.split()}
_MAMBA = {"mamba_n_heads": 4, "mamba_d_head": 16}
_ALWAYS = ("num_key_value_heads", "num_experts_per_tok", "n_routed_experts", "index_n_heads", "index_head_dim")
_HYBRID = ["linear_attention", "full_attention"]
_GEMMA3N = {"altup_num_inputs": 2, "intermediate_size": 24, "activation_sparsity_pattern": [0.95, 0.0]}
_QWEN4 = {
    "indexer_n_heads": 2,
    "indexer_head_dim": 16,
    "indexer_kv_heads": 1,
    "indexer_budget": 8,
    "indexer_compress_ratio": 2,
}
_CHANGES = {
    "bamba": _MAMBA | {"attn_layer_indices": [1]},
    "cohere_compass_text": {"rope_parameters": {"full_attention": {"rope_type": "default", "rope_theta": 1e4}}},
    "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0}, "ffn_config": {"hidden_size": 32}},
    "dots1": {"n_shared_experts": 1},
    "falcon_h1": _MAMBA | {"mamba_d_ssm": 64},
    "gemma3n_text": _GEMMA3N,
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "granitemoehybrid": _MAMBA | {"layer_types": _HYBRID},
    "hunyuan_v1_dense": {"head_dim": 16},
    "hunyuan_v1_moe": {"head_dim": 16},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kolibri1_1": {"index_num_heads": 1},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "lfm2_vl": {"text_config": {"layer_types": ["conv", "full_attention"]}},
    "llama4": {"vision_config": {"vision_output_dim": 32, "projector_input_dim": 32, "projector_output_dim": 32}},
    "longcat_flash": {"head_dim": 8},
    "mamba2": {"num_heads": 4},
    "mimo_v2_flash": {"num_key_value_heads": 1, "head_dim": 24},
    "ministral": {"head_dim": 16},
    "qwen4_exp": {"text_config": _QWEN4},
    "qwen4_exp_text": _QWEN4,
    "recurrent_gemma": {"block_types": ["recurrent", "attention"]},
    "roc_bert": {
        "shape_embed_dim": 8,
        "pronunciation_embed_dim": 8,
        "shape_vocab_size": 8,
        "pronunciation_vocab_size": 8,
    },
    "xmod": {"default_language": "en_XX"},
    "zamba": {"num_hidden_layers": 4, "layers_block_type": ["mamba", "hybrid"] * 2, "attention_hidden_size": 64},
    "zamba2": {"layers_block_type": ["mamba", "hybrid"], "hybrid_layer_ids": [1]},
    "zaya": {"num_experts_per_tok": 1},
}


def _small(config_class):
    """The arguments that make a config class small. Its defaults fill in the rest."""
    defaults = config_class()
    values = {}
    for field in dataclasses.fields(config_class):
        default = vars(defaults).get(field.name)
        if field.name in _SMALL and (type(default) is int or field.name in _ALWAYS):
            values[field.name] = _SMALL[field.name]
        elif field.name in ("bos_token_id", "eos_token_id", "pad_token_id") and default is not None:
            values[field.name] = 0
        elif field.name == "layer_types" and default:
            kinds = list(dict.fromkeys(default))
            values[field.name] = [kinds[0], kinds[-1]]
        elif dataclasses.is_dataclass(default):
            values[field.name] = _small(type(default)) | (
                {"model_type": default.model_type} if default.model_type else {}
            )
        elif field.name == "is_decoder":
            values[field.name] = True
        elif "drop" in field.name and isinstance(default, float):
            values[field.name] = 0.0
    return values


def _merged(values, changes):
    nested = {key: _merged(values[key], x) for key, x in changes.items() if isinstance(values.get(key), dict)}
    return values | changes | nested


def tiny_model(family, **changes):
    """transformers' model in the class that the family is published in. Noise makes every weight count."""
    config_class = own_config_class(family)
    config = config_class(**_merged(_merged(_small(config_class), _CHANGES.get(family, {})), changes))
    auto_class = AutoModelForImageTextToText if has_multimodal_class(config.to_dict()) else AutoModelForCausalLM
    with torch.device("meta"):
        size = sum(weight.numel() for weight in auto_class.from_config(config).parameters())
    assert size < 3e6, f"{size:,} weights"
    torch.manual_seed(0)
    model = auto_class.from_config(config, dtype=torch.float32)
    with torch.no_grad():
        for weight in model.parameters():
            weight += 0.1 * torch.randn(weight.shape)
    return model.eval()


# Those that are not tested, each with the reason.
LEFT_OUT = {
    "blt": "its hashed embeddings cannot be made small",
    "dots3_note": "its config names layers by number",
    "dots3_note_text": "its config names layers by number",
    "emu3": "it needs a published map of image tokens",
    "gemma3n": "its vision tower needs timm",
    "gemma4_assistant": "it reads another model's states, and no tokens",
    "gemma4_unified_assistant": "it reads another model's states, and no tokens",
    "musicgen": "it writes sound",
    "musicgen_melody": "it writes sound",
    "reformer": "its reversible layers have no gradient outside training, or after a frozen embedding",
}
