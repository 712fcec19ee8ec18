"""Tiny models of transformers' architectures, derived from their default configs by the names of the keys."""

import inspect
import itertools
import re
from pathlib import Path

import torch
import transformers
from transformers.models.auto import configuration_auto, modeling_auto

WIDTH, HEADS, VOCABULARY, MOST_ELEMENTS = 32, 2, 128, 7_000_000
TASKS = """IMAGE_TEXT_TO_TEXT SPEECH_SEQ_2_SEQ SEQ_TO_SEQ_CAUSAL_LM MASKED_LM CAUSAL_LM CTC OBJECT_DETECTION
    IMAGE_CLASSIFICATION""".split()  # in order of preference, before the bare model and the other tasks
LAYERS = r"(^|_)(num|n)_(\w+_)?(layers?|blocks)$|^(\w+coder_)?layers$|^depths?$"
# The first pattern that matches a key gives the most that it may be. None leaves it as it is.
LIMITS = {
    r"drop|noise|jitter|mask_\w+_prob": 0,
    r"vocab_size|codebook_size": VOCABULARY,
    r"kernel|(patch|block|image|^feature)_size|stride|window|chunk|crop|pool_|mel_|ratio|max_|length": None,
    r"(qk_nope|qk_rope)_head_dim|rotary_dim": WIDTH // HEADS // 2,
    r"head_dim|head_size|d_kv|d_head|dim_head|kv_channels|d_state|state_size": WIDTH // HEADS,
    r"heads?$|_groups$|^n_group$": HEADS,
    r"experts_per_tok|top_?k$|^moe_k$|num_selected_experts": 2,
    r"topk_group|expand$|^depths$|num_blocks$": 1,
    r"experts$|tokens_per_image|num_quantizers|codebooks": 4,
    r"queries|denoising|num_conv_pos_embeddings|num_filters": 8,
    r"size|dim|channels|^d_|embd|width|rank$|units|features$": WIDTH,
}
LEFT_OPEN = {"head_dim": WIDTH // HEADS, "num_key_value_heads": HEADS, "vocab_size": VOCABULARY}
LEFT_OPEN |= {"num_experts_per_tok": 2, "n_routed_experts": 4, "n_shared_experts": 1}


def classes_by_architecture():
    """For each folder of `transformers.models`, the names of the classes to try."""
    tables = [f"MODEL_FOR_{task}_MAPPING_NAMES" for task in TASKS] + ["MODEL_MAPPING_NAMES"]
    tables += [name for name in vars(modeling_auto) if re.fullmatch(r"MODEL_FOR_\w+_NAMES", name)]
    found = {}
    for table in tables:
        for kind, names in getattr(modeling_auto, table).items():
            folder = configuration_auto.model_type_to_module_name(kind)
            found.setdefault(folder, {})[names if isinstance(names, str) else names[0]] = None
    return {folder: list(names)[:3] for folder, names in sorted(found.items())}


def at_most(value, limit):
    if isinstance(value, list | tuple):
        return [at_most(item, limit) for item in value]
    return min(value, type(value)(limit)) if type(value) is int or (type(value) is float and not limit) else value


def with_fewer_layers(values):
    """Keeps two layers, or one of each kind. Lists with an entry for each layer, or of layers' numbers, follow."""
    counts = {key: value for key, value in values.items() if re.search(LAYERS, key) and type(value) is int}
    result = values | {key: min(count, 2) for key, count in counts.items()}
    if (count := max(counts.values(), default=0)) <= 2 or "depths" in values:  # then the layers are stages
        return values if "depths" in values else result
    lists = {key: value for key, value in values.items() if isinstance(value, list) and value}
    each = {key: value for key, value in lists.items() if len(value) == count}
    kinds = [[str(value[n]) for value in each.values() if isinstance(value[n], str)] for n in range(count)]
    kept = sorted({kinds.index(kind) for kind in kinds})
    kept = kept if len(kept) > 1 else [0, 1]
    for key, value in lists.items():
        if key in each:
            result[key] = [value[n] for n in kept]
        elif re.search("layer|index|indices", key) and all(type(n) is int for n in value):
            result[key] = sorted({min(n, len(kept) - 1) for n in value})
    result |= {key: 1 for key in values if re.search("first_k_dense|dense_layers", key) and values[key]}
    derived = ("out_features", "stage_names")
    return {key: len(kept) if counts.get(key) == count else result[key] for key in result if key not in derived}


def shrunk(config, tokens, fewer_layers, derive_anew):
    """The arguments of a tiny `config`. `tokens` collects the new numbers of the special tokens."""
    if config.model_type == "timm_backbone":  # which needs another package
        config = transformers.ResNetConfig(out_indices=config.out_indices)
    values = {key: vars(config).get(key, value) for key, value in config.to_dict().items() if key[0] != "_"}
    values.pop("per_layer_config", None)
    fields = inspect.signature(type(config)).parameters
    result = {}
    for key, value in (with_fewer_layers(values) if fewer_layers else values).items():
        limit = next((limit for pattern, limit in LIMITS.items() if re.search(pattern, key)), None)
        if isinstance(value, transformers.PreTrainedConfig):
            result[key] = shrunk(value, tokens, fewer_layers, derive_anew)
        elif derive_anew and key != "model_type" and (key not in fields or fields[key].default is None):
            continue
        elif re.search("token_(id|index)$|_id$", key) and type(value) is int and value >= VOCABULARY // 2:
            result[key] = tokens.setdefault(value, VOCABULARY - 1 - len(tokens))
        else:
            result[key] = value if limit is None else at_most(value, limit)
    if type(result.get("image_size")) is int:
        patch = result.get("patch_size")
        result["image_size"] = 4 * patch if type(patch) is int and patch > 7 else min(result["image_size"], 64)
    if "qk_rope_head_dim" in result and "head_dim" in result:
        result["head_dim"] = result["qk_rope_head_dim"]
    return result


def completed(config):
    """Fills in what default configs leave to the checkpoint's."""
    for key in config.sub_configs:
        if isinstance(part := getattr(config, key, None), transformers.PreTrainedConfig):
            completed(part)
    for key, value in {"pad_token_id": 0, "decoder_start_token_id": 1}.items():
        if getattr(config, key, None) is None:
            setattr(config, key, value)
    for key, value in LEFT_OPEN.items():
        if vars(config).get(key, value) is None:
            setattr(config, key, value)
    if isinstance(rope := getattr(config, "rope_parameters", None), dict) and "mrope" in source_of(config):
        pairs = int((vars(config).get("head_dim") or WIDTH // HEADS) * rope.get("partial_rotary_factor", 1)) // 2
        rope["mrope_section"] = [pairs * 3 // 8, pairs * 3 // 8, pairs - pairs * 3 // 8 * 2]
    return config


def source_of(config):
    return "".join(path.read_text() for path in Path(inspect.getfile(type(config))).parent.glob("modeling_*.py"))


def models(class_name):
    """Yields functions that try to build the class, each by a variant of the rule."""

    def build(*variant):
        model_class = getattr(transformers, class_name)
        arguments = shrunk(model_class.config_class(), {}, *variant)
        config = completed(model_class.config_class.from_dict(arguments))
        with torch.device("meta"):
            elements = model_class(config).num_parameters()
        assert elements <= MOST_ELEMENTS, f"it still has {elements:,} elements"
        torch.manual_seed(0)
        model = model_class(config)
        with torch.no_grad():  # so that a weight that is not loaded shows, also if it starts as zeros or ones
            for param in model.parameters():
                param.add_(torch.randn(param.shape).mul(0.02).to(param.dtype))
        return model

    for variant in itertools.product([True, False], [False, True]):
        yield lambda variant=variant: build(*variant)
