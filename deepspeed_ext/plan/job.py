"""The job to plan: the user's model, a micro-batch for it, and their config with each "auto" filled in."""

import functools
import importlib
import inspect
import os
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from .._torch import tree_leaves, tree_map_only
from ..errors import ArgumentError, ConfigError
from ..log import listing
from ..verify import config as configs

_TAKES_LABELS = re.compile(r"(CausalLM|LMHeadModel|MaskedLM|ConditionalGeneration)$")
_HOLD_NO_MEMORY = """
    scheduler steps_per_print wall_clock_breakdown memory_breakdown dump_state tensorboard wandb csv_monitor comet
    flops_profiler comms_logger timers checkpoint log_level dataloader_drop_last
""".split()
_MEDIA = {"pixel_values": "images", "input_features": "sound", "input_values": "sound"}
_OFFLOADS = ("offload_optimizer", "offload_param")
Loss = Callable[[Any], torch.Tensor]  # of an engine


@dataclass(frozen=True)
class Job:
    source: Any  # a Hugging Face config, or the user's function
    config: configs.Config  # as the user wrote it
    gpus: int
    tokens: int
    lora: int | None = None
    checkpointing: bool = False

    @property
    def text_config(self) -> Any:
        return None if callable(self.source) else self.source.get_text_config()

    @property
    def rows(self) -> int:
        """The config's, or as few as the model's context allows."""
        rows, total = (self.config.get(key) for key in ("train_micro_batch_size_per_gpu", "train_batch_size"))
        steps = self.config.get("gradient_accumulation_steps", 1)
        if rows is None and isinstance(total, int) and isinstance(steps, int):
            rows = total // max(steps * self.gpus, 1)
        if not isinstance(rows, int) or rows < 1:
            limits = (getattr(self.text_config, key, 0) for key in ("max_position_embeddings", "max_target_positions"))
            rows = -(-self.tokens // max(next(filter(None, limits), self.tokens), 1))
        return min(rows, self.tokens)

    @property
    def length(self) -> int:
        return -(-self.tokens // self.rows)

    def settled(self, width: int = 1) -> tuple[configs.Config, list[str]]:
        """The config to run, filled in as Trainer would for a model of this width, and notes on what is left out."""
        original, notes = dict(self.config), []
        if isinstance(zero := original.get("zero_optimization"), dict):
            on_disk = [
                key for key in _OFFLOADS if isinstance(zero.get(key), dict) and zero[key].get("device") == "nvme"
            ]
            original["zero_optimization"] = zero | {key: zero[key] | {"device": "cpu"} for key in on_disk}
            notes += ["What goes to NVMe is counted as the host's."] * bool(on_disk)
        config, left_out = configs.adapt(original, configs.Machine(self.gpus, self.rows, width, True, True))
        if (steps := configs.micro_steps(original, self.gpus)) < 1:
            raise ConfigError(f'Config key "gradient_accumulation_steps" must be at least 1, not {steps}.')
        config["gradient_accumulation_steps"] = steps
        left_out += ["deepspeed_ext.monitor"] * bool(config.get("deepspeed_ext", {}).pop("monitor", None))
        if left_out := [f'"{key}"' for key in left_out if key not in _HOLD_NO_MEMORY]:
            notes.append(f"The plan leaves out the config's {listing(left_out)}.")
        if getattr(self.source, "quantization_config", None):
            notes.append("The weights are counted unquantized.")
        takes = {} if callable(self.source) else inspect.signature(_class_of(self.source).forward).parameters
        if media := sorted({_MEDIA[name] for name in takes if name in _MEDIA and not self._sound_shape}):
            notes.append(
                f"The batch has no {' or '.join(media)}, so their encoder's activations and gathered weights are left "
                "out. MODULE:FUNCTION can give a batch that has them."
            )
        return config, notes

    def build(self, device: str) -> tuple[nn.Module, configs.Config, Loss]:
        with torch.device(device):
            made = self._call_function() if callable(self.source) else self._from_config()
            model, inputs = made if isinstance(made, tuple) and len(made) == 2 else (made, None)
            if not isinstance(model, nn.Module):
                raise ArgumentError(
                    f"The function must return a model, or it and a batch, not a {type(made).__name__}."
                )
            inputs = self._batch_for(model) if inputs is None else inputs
            width = getattr(getattr(model, "config", None), "hidden_size", None) or _width_of(model)
            width = getattr(self.text_config, "hidden_size", width)
            if self.checkpointing:
                _enable_checkpointing(model)
            if self.lora:
                peft = _imported("peft")
                model = peft.get_peft_model(model, peft.LoraConfig(r=self.lora, target_modules="all-linear"))
        return model.train(), self.settled(width)[0], functools.partial(_loss, inputs=self._placed(inputs, device))

    @property
    def dtype(self) -> torch.dtype:
        is_enabled = functools.partial(configs.is_enabled, self.settled()[0])
        return torch.bfloat16 if is_enabled("bf16", "bfloat16") else torch.half if is_enabled("fp16") else torch.float

    @property
    def _sound_shape(self) -> tuple[int, int, int] | None:
        """Whisper's kind always hears 30 seconds, and the tokens are its transcript."""
        if getattr(self.source, "model_type", None) != "whisper":
            return None
        return self.rows, self.source.num_mel_bins, 2 * self.source.max_source_positions

    def _call_function(self) -> Any:
        required = [each for each in inspect.signature(self.source).parameters.values() if each.default is each.empty]
        return self.source(self.tokens) if required else self.source()

    def _from_config(self) -> nn.Module:
        return _class_of(self.source)(self.source).to(self.dtype)

    def _batch_for(self, model: nn.Module) -> Any:
        ids, takes = torch.ones(self.rows, self.length, dtype=torch.long), inspect.signature(model.forward).parameters
        main = {"input_features": torch.empty(self._sound_shape)} if self._sound_shape else {"input_ids": ids}
        if not hasattr(model, "config") or not main.keys() <= takes.keys():
            return ids
        has_labels = any(_TAKES_LABELS.search(type(module).__name__) for module in model.modules())
        optional = {"labels": ids if has_labels else None, "use_cache": False}
        return main | {name: value for name, value in optional.items() if name in takes}

    def _placed(self, inputs: Any, device: str) -> Any:
        inputs = dict(inputs) if isinstance(inputs, Mapping) else inputs
        return tree_map_only(
            torch.Tensor, lambda x: x.to(device, self.dtype if x.is_floating_point() else None), inputs
        )


def find_source(name: str) -> Any:
    module, _, function = name.rpartition(":")
    if module and function.isidentifier() and not os.path.exists(name):
        sys.path.insert(0, str(Path(module).parent) if module.endswith(".py") else os.getcwd())
        try:
            found = getattr(importlib.import_module(Path(module).stem if module.endswith(".py") else module), function)
        except Exception as error:
            raise ArgumentError(f"Cannot load {name}: {type(error).__name__}: {error}") from error
        if not callable(found):
            raise ArgumentError(f"{name} must be a function, not a {type(found).__name__}.")
        return found
    transformers = _imported("transformers")
    try:
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        _class_of(config)
    except Exception as error:
        raise ArgumentError(
            f"Cannot read a model's config from {name}: {str(error).splitlines()[0]}\n"
            "Give a Hugging Face name or folder, or MODULE:FUNCTION for a model that has code of its own."
        ) from error
    return config


def _imported(package: str) -> Any:
    try:
        return importlib.import_module(package)
    except ImportError as error:
        raise ArgumentError(f"This needs {package}: pip install 'deepspeed_ext[hf]'") from error


def _class_of(config: Any) -> Any:
    import transformers

    named = (getattr(transformers, name, None) for name in config.architectures or ())
    tasks = transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING, transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    by_task = (task[type(config)] for task in tasks if type(config) in task)
    return next(filter(None, named), None) or next(by_task, None) or transformers.MODEL_MAPPING[type(config)]


def _width_of(model: nn.Module) -> int:
    widths = sorted(min(param.shape) for param in model.parameters() if param.dim() == 2)
    return widths[len(widths) // 2] if widths else 1


def _enable_checkpointing(model: Any) -> None:
    if getattr(model, "supports_gradient_checkpointing", False):
        return model.gradient_checkpointing_enable({"use_reentrant": False})
    for layer in _layers_of(model):
        layer.forward = functools.partial(checkpoint, layer.forward, use_reentrant=False)


def _layers_of(module: nn.Module) -> Iterator[nn.Module]:
    for child in module.children():
        yield from [child] if isinstance(module, nn.ModuleList | nn.Sequential) else _layers_of(child)


def _loss(engine: Any, inputs: Any) -> torch.Tensor:
    """The model's own, or else the mean of its first output. As in Trainer, no other output outlasts the call."""
    if isinstance(inputs, dict):
        output = engine(**inputs)
    else:
        output = engine(*inputs) if isinstance(inputs, tuple | list) else engine(inputs)
    loss = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", None)
    return tree_leaves(output)[0].mean() if loss is None else loss
