"""Inputs for any model of transformers, guessed from the arguments of its `forward`, and a loss for any output."""

import inspect

import torch
import transformers
from tiny import VOCABULARY
from torch.utils._pytree import tree_leaves

ROWS, TOKENS = 2, 8
TEXT = ("input_ids", "decoder_input_ids")


def setting(config, *keys, default=None):
    """The first of `keys` that the config or one of its parts has."""
    parts = [config, *(part for part in vars(config).values() if isinstance(part, transformers.PreTrainedConfig))]
    parts.sort(key=lambda part: "vision" not in type(part).__name__.lower())
    return next((value for key in keys for part in parts if (value := getattr(part, key, None))), default)


def images(config, arguments):
    size, channels = setting(config, "image_size", default=64), setting(config, "num_channels", default=3)
    image = (channels, *(size if isinstance(size, list | tuple) else (size, size)))
    if "image_grid_thw" in arguments:  # patches in a row
        patch, frames = setting(config, "patch_size"), setting(config, "temporal_patch_size", default=1)
        grid = {"image_grid_thw": torch.tensor([[1, 4, 4]] * ROWS)}
        return [{"pixel_values": (ROWS * 16, 3 * frames * patch**2)} | grid]
    sizes = {"image_sizes": torch.tensor([image[1:]] * ROWS)} if "image_sizes" in arguments else {}
    frames = setting(config, "num_frames", default=2)
    return [{"pixel_values": (ROWS, *more, *image)} | known for known in ({}, sizes) for more in ([], [frames])]


def sounds(config, arguments):
    if "input_values" in arguments:
        return [{"input_values": shape} for shape in ((ROWS, 4000), (ROWS, 1, 4000), (ROWS, 1024, 128))]
    bins = setting(config, "num_mel_bins", "input_feat_per_channel", "feature_projection_input_dim", default=80)
    frames = 2 * setting(config, "max_source_positions", default=32)
    mask = {"input_features_mask": torch.ones(ROWS, frames).long()} if "input_features_mask" in arguments else {}
    return [{"input_features": (ROWS, 64, bins)}, {"input_features": (ROWS, bins, frames)} | mask]


def with_placeholders(model, inputs, kind):
    """Puts as many of the special tokens into the text as the model makes features of an image or a sound."""
    token = setting(model.config, f"{kind}_token_id", f"{kind}_token_index")
    owner = next((part for part in (model, model.base_model) if hasattr(part, f"get_{kind}_features")), None)
    if token is None or owner is None or "input_ids" not in inputs:
        return inputs
    features = getattr(owner, f"get_{kind}_features")(**{k: v for k, v in inputs.items() if k not in TEXT})
    features = tree_leaves(getattr(features, "pooler_output", features))
    count = sum(feature.numel() // feature.shape[-1] for feature in features) // ROWS
    text = torch.cat([inputs["input_ids"][:, :1], torch.full((ROWS, count), token), inputs["input_ids"][:, 1:]], 1)
    typed = "mm_token_type_ids" in inspect.signature(model.forward).parameters
    return inputs | {"input_ids": text} | ({"mm_token_type_ids": (text == token).int()} if typed else {})


def makers(model):
    """Yields functions that draw a batch which the model may accept, the fullest first."""
    config, arguments = model.config, inspect.signature(model.forward).parameters
    texts = [name for name in ("qformer_input_ids", *TEXT) if name in arguments]
    media = [("image", each) for each in images(config, arguments)] if "pixel_values" in arguments else []
    if arguments.keys() & {"input_values", "input_features"}:
        media += [("audio", each) for each in sounds(config, arguments)]

    def draw(kind, shapes, labelled):
        inputs = {name: torch.randint(5, min(VOCABULARY // 4, 24), (ROWS, TOKENS)) for name in texts}
        inputs |= {name: torch.randn(shape) if type(shape) is tuple else shape for name, shape in shapes.items()}
        if "bbox" in arguments:
            inputs["bbox"] = torch.randint(20, (ROWS, TOKENS, 4)).sort().values
        with torch.no_grad():
            inputs = with_placeholders(model, inputs, kind)
        return inputs | ({"labels": inputs[texts[-1]]} if labelled else {})

    for kind, shapes in media + [("text", {})] * bool(texts):
        for labelled in [True, False] if texts and "labels" in arguments else [False]:
            yield lambda kind=kind, shapes=shapes, labelled=labelled: draw(kind, shapes, labelled)


def loss_of(output):
    """The model's own loss, or else a bounded function of all that it returns."""
    if getattr(output, "loss", None) is not None:
        return output.loss.mean()
    tensors = [leaf.flatten() for leaf in tree_leaves(output) if torch.is_tensor(leaf) and leaf.requires_grad]
    return sum((t.clamp(-50, 50) + torch.arange(len(t)).cos()).tanh().square().mean() for t in tensors if len(t))
