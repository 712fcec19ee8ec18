"""`Accelerator.prepare` for any number of models. accelerate's own builds each engine."""

import contextlib
import copy
from collections.abc import Callable, Iterator
from typing import Any

import accelerate
import torch
from accelerate.utils import DummyOptim
from accelerate.utils.deepspeed import DeepSpeedOptimizerWrapper
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DataLoader

from ...errors import UnsupportedError
from ...log import warn
from ...patching import replaced
from ...runtime.engine import Engine
from ...runtime.stock_path import substitutes
from ...training.adapter import live_engines
from ...zero3.params import full_param
from .loop import Loop, loop_of

# accelerate fills these in once, in the config that all models share.
_AUTO_FOR_EACH_OPTIMIZER = """
    gradient_clipping optimizer.params.lr optimizer.params.weight_decay scheduler.params.warmup_max_lr
    scheduler.params.warmup_num_steps scheduler.params.total_num_steps""".split()
_BATCH_SIZE = "train_micro_batch_size_per_gpu"


class Together(torch.nn.ModuleList):
    """Models that one optimizer trains. They share an engine, and the program calls them as they are."""

    @property
    def config(self) -> Any:
        """From which accelerate takes the sizes for "auto"."""
        return self[0].config


def whole_state_dict(model: torch.nn.Module) -> dict[str, Any]:
    with torch.no_grad():
        entries = model.state_dict(keep_vars=True).items()
        return {
            name: full_param(each).to("cpu", copy=True) if torch.is_tensor(each) else each for name, each in entries
        }


class _Weights:
    """A model in the form of an object that accelerate saves on the main process, and loads on all."""

    def __init__(self, model: torch.nn.Module) -> None:
        self.load_state_dict, self.model = model.load_state_dict, model

    def state_dict(self) -> dict[str, Any]:
        return whole_state_dict(self.model) if accelerate.PartialState().is_local_main_process else {}


def prepare(accelerator: Any, stock: Callable[..., Any], *args: Any, device_placement: Any = None) -> Any:
    if device_placement is not None:
        return stock(*args, device_placement=device_placement)
    _batch_sizes(accelerator).update(each.batch_size for each in args if isinstance(each, DataLoader))
    if earlier := _prepared_without_optimizer(args):
        results = _prepare_again(accelerator, stock, earlier, args)
    elif any(isinstance(each, torch.nn.Module) for each in args):
        _check_no_optimizer_came_first(accelerator, args)
        results = _prepare_models(accelerator, stock, args)
    else:
        _came_first(accelerator).update(*(_held_by(each) for each in args if isinstance(each, torch.optim.Optimizer)))
        results = _prepare_others(accelerator, stock, args)
    return tuple(results) if len(results) != 1 else results[0]


def _came_first(accelerator: Any) -> set[int]:
    """The parameters, by id, of the optimizers that have come with no model. accelerate leaves those as they are."""
    return vars(accelerator).setdefault("deepspeed_ext_came_first", set())


def _check_no_optimizer_came_first(accelerator: Any, args: tuple[Any, ...]) -> None:
    params = (param for each in args if isinstance(each, torch.nn.Module) for param in each.parameters())
    if not any(map(_is_optimizer, args)) and not _came_first(accelerator).isdisjoint(map(id, params)):
        raise UnsupportedError(
            "This model's optimizer was prepared before it. Prepare them together, or the model first."
        )


def _prepare_others(accelerator: Any, stock: Callable[..., Any], args: tuple[Any, ...]) -> list[Any]:
    """Under DeepSpeed, accelerate leaves a scheduler that comes alone as it is, and programs count on that."""
    results = list(stock(*args)) if len(args) != 1 else [stock(*args)]
    if (loop := loop_of(accelerator)) is None or not loop.is_prepared_in_parts:
        return results
    return [accelerator.prepare_scheduler(each) if isinstance(each, LRScheduler) else each for each in results]


def _prepared_without_optimizer(args: tuple[Any, ...]) -> list[Any]:
    """The engines that earlier calls have made of the models which these optimizers train."""
    models = (each for each in args if isinstance(each, torch.nn.Module) and not isinstance(each, Engine))
    given, earlier = {id(param) for model in models for param in model.parameters()}, []
    for held in (_held_by(each) - given for each in args if _is_optimizer(each)):
        found = [each for each in live_engines() if not held.isdisjoint(map(id, each.module.parameters()))]
        if len({each.module for each in found}) > 1 and not any(each.basic_optimizer for each in found):
            raise UnsupportedError("Models that one optimizer trains must come in one call of prepare() with it.")
        earlier += [each.engine for each in found[-1:] if each.basic_optimizer is None]
    return list(dict.fromkeys(earlier))


def _prepare_again(accelerator: Any, stock: Callable[..., Any], earlier: list[Any], args: tuple[Any, ...]) -> list[Any]:
    """An engine is built with its optimizer. The program holds the earlier one, so that becomes another name for it."""
    models, others = [each.module for each in earlier], [each for each in args if each not in earlier]
    accelerator._models[:] = [each for each in accelerator._models if each not in earlier]
    saved = accelerator._custom_objects
    saved[:] = [each for each in saved if not (isinstance(each, _Weights) and each.model in models)]
    for each in earlier:
        each.destroy()
    prepared = _prepare_models(accelerator, stock, (*models, *others))
    for each in earlier:
        engine = prepared.pop(0)
        each.__class__, each.__dict__ = type(engine), vars(engine)
        vars(engine)["deepspeed_ext_names"] = engine, each  # the end of either would destroy both
    if (loop := loop_of(accelerator)) is not None:
        loop.is_prepared_in_parts = True
    return [each if each in earlier else prepared.pop(0) for each in args]


def _prepare_models(accelerator: Any, stock: Callable[..., Any], args: tuple[Any, ...]) -> list[Any]:
    results = list(args)
    for places in _groups(args):
        models = [place for place in places if isinstance(args[place], torch.nn.Module)]
        others = [place for place in places if place not in models]
        model = args[models[0]] if len(models) == 1 else Together(args[place] for place in models)
        engine, *prepared = _prepare_one(accelerator, stock, model, [args[place] for place in others])
        for place, each in zip(others, prepared, strict=True):
            results[place] = each
        if len(models) == 1:
            results[models[0]] = engine
    _save_untrained_as_weights(accelerator)
    return results


def _save_untrained_as_weights(accelerator: Any) -> None:
    """At stage 3 and in bf16, DeepSpeed gives a teacher a stand-in for an optimizer, on which `save_state` fails."""
    trained = [engine.module for engine in accelerator._models if getattr(engine, "basic_optimizer", None)]
    for engine in list(accelerator._models) if loop_of(accelerator) else ():
        has_stand_in = getattr(engine, "basic_optimizer", True) is None and engine.optimizer is not None
        if has_stand_in and engine.module not in trained:
            accelerator._models.remove(engine)
            accelerator.register_for_checkpointing(_Weights(engine.module))


def _is_optimizer(value: Any) -> bool:
    return isinstance(value, torch.optim.Optimizer | DummyOptim)


def _groups(args: tuple[Any, ...]) -> list[list[int]]:
    """The places of each engine's arguments: an optimizer with its models and its scheduler, or a model alone."""
    models = [place for place, each in enumerate(args) if isinstance(each, torch.nn.Module)]
    optimizers = [place for place, each in enumerate(args) if _is_optimizer(each)]
    if len(models) == 1 and len(optimizers) <= 1:
        return [list(range(len(args)))]
    groups: list[list[int]] = []
    for place in optimizers:
        held = _held_by(args[place])
        own = [each for each in models if any(id(param) in held for param in args[each].parameters())]
        if not own or any(each in group for each in own for group in groups):
            raise UnsupportedError(
                f"Argument {place + 1} of prepare() is an optimizer with no model of its own in this call, and an "
                "engine has one optimizer. Pass each optimizer with the modules that it trains, or make one optimizer "
                "with several parameter groups."
            )
        schedulers = [each for each in range(len(args)) if getattr(args[each], "optimizer", None) is args[place]]
        groups.append([*own, place, *schedulers])
    groups += [[place] for place in models if not any(place in group for group in groups)]
    groups[0] += [place for place in range(len(args)) if not any(place in group for group in groups)]  # data loaders
    return groups


def _keep(optimizer: Any) -> Any:
    """With offload, accelerate would put one of DeepSpeed's in its place. Only DeepSpeed's own path needs that."""
    substitutes[optimizer] = accelerate.utils.deepspeed.map_pytorch_optim_to_deepspeed
    return optimizer


def _held_by(optimizer: Any) -> set[int]:
    if isinstance(optimizer, DummyOptim):  # whose iterators can be read only once
        items = (
            each | {"params": list(each["params"])} if isinstance(each, dict) else each for each in optimizer.params
        )
        optimizer.params = list(items)
    items = optimizer.params if isinstance(optimizer, DummyOptim) else optimizer.param_groups
    return {id(param) for each in items for param in (each["params"] if isinstance(each, dict) else [each])}


def _prepare_one(accelerator: Any, stock: Callable[..., Any], model: Any, others: list[Any]) -> list[Any]:
    plugin, trains = accelerator.deepspeed_plugin, any(map(_is_optimizer, others))
    if not trains and not others and next(model.parameters(), None) is None:  # such as a loss
        return [model.to(accelerator.device)]
    wrapper, loop = accelerator.deepspeed_engine_wrapped, loop_of(accelerator)
    if "optimizer" in plugin.deepspeed_config:  # which DeepSpeed then builds, even with no `DummyOptim`
        is_for_inference = not trains and not any(param.requires_grad for param in model.parameters())
    else:
        is_for_inference = not trains and not plugin.hf_ds_config.is_zero3()
    accelerator.deepspeed_engine_wrapped = None  # or accelerate says that the second model will not train
    try:
        with (
            _for_inference(accelerator) if is_for_inference else _with_own_autos(plugin) as autos,
            _with_batch_size(accelerator, others),
            replaced(accelerate.accelerator, map_pytorch_optim_to_deepspeed=_keep),
        ):
            prepared = stock(model, *others)
    finally:
        if wrapper is not None and wrapper.engine.basic_optimizer is not None:
            accelerator.deepspeed_engine_wrapped = wrapper
    engine, *_ = prepared = list(prepared) if others else [prepared]
    if engine.basic_optimizer is None:
        return prepared
    is_ours, wrapper = getattr(engine, "_training", None) is not None, accelerator.deepspeed_engine_wrapped
    if wrapper.engine is not engine and not (is_ours and loop):
        message = "With a model on DeepSpeed's own path, an Accelerator trains only its first. Give each its own."
        if is_ours or loop:
            raise UnsupportedError(message)
        warn(message)
    if is_ours:
        wrapper.loop = loop = loop or Loop()
        loop.add(engine)
        engine._training.updater.limit_is_default |= "gradient_clipping" in autos
        if isinstance(optimizer := accelerator._optimizers[-1], DeepSpeedOptimizerWrapper):
            optimizer.loop = loop
    return prepared


@contextlib.contextmanager
def _with_own_autos(plugin: Any) -> Iterator[list[str]]:
    """Yields the keys that are "auto" for this optimizer, among them those that were filled in for an earlier one."""
    filled: dict[str, Any] = vars(plugin).setdefault("deepspeed_ext_filled_in", {})
    for key, value in filled.items():
        if plugin.get_value(key) == value:
            block, name = plugin.hf_ds_config.find_config_node(key)
            block[name] = "auto"
    yield (autos := [key for key in _AUTO_FOR_EACH_OPTIMIZER if plugin.is_auto(key)])
    vars(plugin)["deepspeed_ext_filled_in"] = {key: plugin.get_value(key) for key in autos}


def _batch_sizes(accelerator: Any) -> set[int | None]:
    """Of the data loaders that it has been given."""
    return vars(accelerator).setdefault("deepspeed_ext_batch_sizes", set())


@contextlib.contextmanager
def _with_batch_size(accelerator: Any, others: list[Any]) -> Iterator[None]:
    """accelerate takes "auto" from a loader in the same call. An earlier one does too, and inference needs none."""
    plugin, config = accelerator.deepspeed_plugin, accelerator.deepspeed_plugin.deepspeed_config
    before = {}
    if plugin.is_auto(_BATCH_SIZE) and not any(isinstance(each, DataLoader) for each in others):
        if "optimizer" not in config and not any(map(_is_optimizer, others)):
            before = {key: config.get(key, "auto") for key in (_BATCH_SIZE, "train_batch_size")}
            config.update({_BATCH_SIZE: 1, "train_batch_size": "auto"})
        elif sizes := list(filter(None, _batch_sizes(accelerator))):
            size = min(sizes) if plugin.is_train_batch_min else max(sizes)
            config[_BATCH_SIZE] = size // accelerator.num_processes if accelerator.split_batches else size
    try:
        yield
    finally:
        config.update(before)


@contextlib.contextmanager
def _for_inference(accelerator: Any) -> Iterator[list[str]]:
    """For a model with no optimizer, such as a teacher. Stages 1 and 2 have nothing to shard there, and refuse it."""
    plugin, trained = accelerator.deepspeed_plugin, vars(accelerator).get("deepspeed_config")
    config = copy.deepcopy(plugin.deepspeed_config)
    config.pop("optimizer", None)
    config.pop("scheduler", None)
    if not plugin.hf_ds_config.is_zero3():
        config["zero_optimization"] = {"stage": 0}
    with replaced(plugin, deepspeed_config=config), replaced(plugin.hf_ds_config, config=config):
        yield []
    accelerator.deepspeed_config = trained or accelerator.deepspeed_config
