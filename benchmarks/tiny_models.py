"""Other people's models at a size that trains in a moment, with random weights and no download."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F

WORDS, TOKENS, ROWS = 128, 16, 2
CLASSES, PIXELS, IMAGES = 10, 64, 4
MOST_PARAMETERS = 3_000_000

# Each value, and the names under which configs have it.
_SIZES = {
    WORDS: """
        vocab_size vocab_size_per_layer_input decoder_vocab_size text_vocab_size unpadded_vocab_size
    """,
    32: """
        hidden_size d_model n_embd n_embed dim emb_dim embed_dim embedding_size embedding_dim
        word_embed_proj_dim input_embedding_size output_embedding_size attention_hidden_size
        lru_width mamba_d_ssm hidden_size_global encoder_hidden_size pooler_hidden_size
        pronunciation_embed_dim shape_embed_dim
    """,
    64: """
        intermediate_size ffn_dim n_inner d_ff d_inner dff dim_ff decoder_ffn_dim encoder_ffn_dim
        ffn_hidden_size feed_forward_size intermediate_size_mlp dense_intermediate_size
        shared_intermediate_size block_ff_dim mlp_only_intermediate_size max_position_embeddings
        n_positions max_seq_len
    """,
    16: """
        moe_intermediate_size shared_expert_intermediate_size moe_shared_expert_intermediate_size
        expert_ffn_hidden_size expert_intermediate_size kv_lora_rank q_lora_rank o_lora_rank
        index_head_dim qk_head_dim shared_experts_intermediate_size
    """,
    8: """
        head_dim d_head d_kv dim_head kv_channels attention_head_size v_head_dim global_head_dim
        linear_key_head_dim linear_value_head_dim linear_head_dim swa_head_dim mamba_d_head
        mamba_head_dim state_size mamba_d_state ssm_state_size chunk_size mamba_chunk_size
        hidden_size_per_layer_input laurel_rank index_topk qk_rope_head_dim qk_nope_head_dim
        attention_head_dim mamba_headdim adapter_rank hc_lowrank mamba_n_heads n_mamba_heads
        mamba_num_heads
    """,
    4: """
        num_attention_heads n_head n_heads num_heads attention_heads decoder_attention_heads
        encoder_attention_heads num_decoder_attention_heads num_encoder_attention_heads
        num_key_value_heads linear_num_key_heads linear_num_value_heads linear_num_heads
        swa_num_attention_heads swa_num_key_value_heads index_n_heads rotary_dim num_experts
        num_local_experts n_routed_experts moe_num_experts zero_expert_num
    """,
    2: """
        num_hidden_layers n_layer n_layers num_layers num_blocks decoder_layers encoder_layers
        num_decoder_layers num_encoder_layers depth num_experts_per_tok moe_topk moe_k top_k_experts
        num_experts_per_token
    """,
    1: """
        num_expert_group n_group topk_group n_groups mamba_n_groups first_k_dense_replace
        num_dense_layers
    """,
    0: """
        num_kv_shared_layers num_nextn_predict_layers decoder_layerdrop layerdrop
    """,
}
_SMALL = {name: size for size, names in _SIZES.items() for name in names.split()}
_LAYER_COUNTS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers")

_ROPE = {"rope_type": "default", "rope_theta": 1e4}
# What the table above gets wrong for one model.
_OWN = {
    "mamba2": {"num_heads": 8},
    "falcon_h1": {"mamba_d_ssm": 64},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "bamba": {"attn_layer_indices": [1]},
    "recurrent_gemma": {"block_types": ["recurrent", "attention"]},
    "reformer": {
        "axial_pos_shape": [4, 4],
        "axial_pos_embds_dim": [16, 16],
        "attn_layers": ["local"] * 2,
    },
    "cohere_compass_text": {"rope_parameters": {"full_attention": _ROPE}},
    "dbrx": {"attn_config": {"kv_n_heads": 4, "rope_theta": 1e4, "clip_qkv": 8.0}},
    "dots1": {"n_shared_experts": 1},
    "hunyuan_v1_dense": {"head_dim": 8},
    "hunyuan_v1_moe": {"head_dim": 8},
    "kolibri1_1": {"index_layers": [1], "head_dim": 16, "index_num_heads": 1},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "mimo_v2_flash": {"head_dim": 24, "num_key_value_heads": 2},
    "ministral": {"head_dim": 8},
    "qwen4_exp_text": {"layer_types": ["linear_attention"] * 2},
    "zamba": {"num_hidden_layers": 3, "layers_block_type": ["mamba", "hybrid", "hybrid"]}
    | {"attention_hidden_size": 64, "attention_head_dim": 16},
    "zamba2": {"attention_hidden_size": 64, "attention_head_dim": 16, "hybrid_layer_ids": [1]},
    "zaya": {"num_experts_per_tok": 1},
    "musicgen_decoder": {"num_codebooks": 1},
    "musicgen_melody_decoder": {"num_codebooks": 1},
    "xmod": {"default_language": "en_XX"},
}

_THIN_RESNET = {"channels": (16, 16, 32, 32), "layers": (1, 1, 1, 1)}
_SHALLOW = {"depths": (1, 1, 1, 1)}
_SMALL_AS_IT_IS = """
    test_resnet test_byobnet test_efficientnet test_efficientnet_gn test_efficientnet_evos
    test_convnext test_nfnet test_vit test_mambaout dla46_c mobilenetv2_035 mobilenetv3_small_050
    mobilenetv4_conv_small_035 mnasnet_small lcnet_035 tinynet_e regnetx_002 regnety_002
    mobilevit_xxs edgenext_xx_small
"""
TIMM = {name: {} for name in _SMALL_AS_IT_IS.split()} | {
    "resnet18": _THIN_RESNET,
    "seresnet18": _THIN_RESNET,
    "ecaresnet26t": _THIN_RESNET,
    "densenet121": {"growth_rate": 8, "block_config": (2, 3, 3, 2)},
    "ghostnet_050": {},
    "rexnet_100": {"depth_mult": 0.3, "width_mult": 0.3},
    "convnextv2_atto": _SHALLOW | {"dims": (16, 16, 32, 32)},
    "pvt_v2_b0": _SHALLOW | {"embed_dims": (16, 16, 40, 32)},
    "xcit_nano_12_p16_224": {"depth": 2, "embed_dim": 32},
    "deit_tiny_distilled_patch16_224": {"depth": 2, "embed_dim": 48},
    "swin_tiny_patch4_window7_224": _SHALLOW | {"embed_dim": 12, "window_size": 4},
}


@dataclass(frozen=True)
class Model:
    build: Callable
    inputs: Callable
    loss_fn: Callable


def language_model_names():
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    return list(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)


def language_model(name):
    import transformers

    transformers.logging.set_verbosity_error()
    default = transformers.AutoConfig.for_model(name)
    kind = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(default)]
    if kind.config_class is not type(default) and default.sub_configs:
        default = default.get_text_config(decoder=True)
    build = partial(_build_language_model, kind, _shrunk(default))
    with torch.device("meta"):
        count = sum(param.numel() for param in build().parameters())
    if count > MOST_PARAMETERS:
        raise ValueError(f"it still has {count:,} parameters")
    return Model(build, _sentences, _next_token)


def _shrunk(config):
    """A new config rather than an edited one, so that what it derives is small too."""
    settings = config.to_dict()
    settings.pop("per_layer_config", None)
    layers = next((settings[key] for key in _LAYER_COUNTS if settings.get(key)), None)
    small = {}
    for key, value in settings.items():
        if key in config.sub_configs and value is not None:
            small[key] = _shrunk(getattr(config, key)).to_dict()
        elif key in _SMALL and (type(value) in (int, float) or _needs_a_size(key, value)):
            small[key] = type(value or 0)(_SMALL[key]) if value != 0 else value
        elif key.endswith(("_token_id", "_index")) and isinstance(value, int) and value >= WORDS:
            small[key] = 0
        elif isinstance(value, list) and len(value) == layers:
            # One layer of each kind, where there are several.
            other = next((kind for kind in value if kind != value[0]), value[0])
            small[key] = [_SMALL[key]] * 2 if key in _SMALL else [value[0], other]
    small |= {key: key == "is_decoder" for key in ("is_decoder", "use_cache") if key in settings}
    return type(config).from_dict(settings | small | _OWN.get(config.model_type, {}))


def _needs_a_size(key, value):
    return value is None and ("expert" in key or key in ("num_key_value_heads", "vocab_size"))


def _build_language_model(kind, config):
    return kind(copy.deepcopy(config)).train()


def _sentences(step, rank):
    return torch.randint(3, WORDS, (ROWS, TOKENS))  # the first ids are special in many models


def _next_token(model, ids):
    logits = model(input_ids=ids).logits
    return F.cross_entropy(logits[:, :-1].flatten(0, 1).float(), ids[:, 1:].flatten())


def image_model(name):
    import timm

    fixed = timm.get_pretrained_cfg_value(name, "fixed_input_size")
    sizes = TIMM[name] | {"num_classes": CLASSES} | ({"img_size": PIXELS} if fixed else {})
    return Model(partial(timm.create_model, name, pretrained=False, **sizes), _images, _classify)


def _images(step, rank):
    return torch.randn(IMAGES, 3, PIXELS, PIXELS), torch.randint(CLASSES, (IMAGES,))


def _classify(model, batch):
    return F.cross_entropy(model(batch[0]).float(), batch[1])
