"""Writes gradients as safetensors files with the index that Hugging Face loaders read."""

import importlib.util
import json
import os
import re
import shutil
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from ..errors import ArgumentError, DeepSpeedExtError, UnsupportedError
from ..log import listing

INDEX = "model.safetensors.index.json"
FILE_BYTES = 1 << 27  # and so the most that the writer holds, unless one gradient is larger
_CONTENT = {"content": "gradients"}
_OUR_FILES = "gradients-*-of-*.safetensors"
_KEY_OF = {"__metadata__": ".__metadata__"}  # safetensors reserves it, and no parameter's name begins with a dot

_WEIGHT_SUFFIXES = {".pth", ".ckpt", ".gguf", ".ggml", ".onnx", ".keras", ".tflite", ".distcp", ".nemo", ".pdparams"}
# These hold batches and the like too, so they count only with a telling name or beside a model's config.
_TENSOR_SUFFIXES = {".safetensors", ".bin", ".pt", ".h5", ".hdf5", ".msgpack", ".npz", ".pkl", ".pb", ".index"}
_TELLING_NAME = re.compile("model|weight|adapter|consolidated|checkpoint|ckpt|state_dict", re.IGNORECASE)
_MODEL_CONFIGS = ("config.json", "adapter_config.json", "params.json")

Gradients = Iterator[tuple[str, torch.Tensor | None]]


def check_can_save(folder: object) -> None:
    if not isinstance(folder, str | os.PathLike):
        raise ArgumentError(f"folder must be a path, not a {type(folder).__name__}.")
    if importlib.util.find_spec("safetensors") is None:
        raise UnsupportedError("grads.save() needs the safetensors package: pip install safetensors.")


def save(
    folder: str | os.PathLike[str], grads: Gradients, rank: int | None, collect: Callable[[Any], list[Any]]
) -> None:
    """Every rank runs `grads` to its end, whatever happens to a writer, and then all learn the outcome.

    `rank` names the part of the model that this rank writes, if any.
    """
    target = Path(folder) / f"rank{rank}" if rank else Path(folder)
    problem = None
    if rank is not None:
        try:
            _check_holds_no_weights(Path(folder))
            _write(target, grads)
        except Exception as error:
            problem = f"rank {rank} could not write to {target}: {error}"
    for _ in grads:
        pass
    if problems := list(filter(None, collect(problem))):
        raise DeepSpeedExtError(f"grads.save() failed: {'; '.join(problems)}")


def _write(folder: Path, grads: Gradients) -> None:
    from safetensors.torch import save_file

    _check_holds_no_weights(folder)
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder, prefix=".unfinished-") as temporary:
        work = Path(temporary)
        contents: list[list[str]] = []
        total = 0
        for tensors in _files(grads):
            save_file(tensors, work / str(len(contents)), metadata={"format": "pt"})
            contents.append(list(tensors))
            total += sum(tensor.nbytes for tensor in tensors.values())
            tensors.clear()
        files = [f"gradients-{i + 1:05}-of-{len(contents):05}.safetensors" for i in range(len(contents))]
        weight_map = {name: file for file, names in zip(files, contents, strict=True) for name in names}
        index = {"metadata": {"total_size": total, **_CONTENT}, "weight_map": weight_map}
        (work / INDEX).write_text(json.dumps(index, indent=2))
        for path in work.iterdir():
            shutil.copymode(work / INDEX, path)  # safetensors ignores the umask
            with path.open("rb") as written:
                os.fsync(written.fileno())

        # The index goes first and comes back last: with it, the folder holds one whole save.
        for old in [folder / INDEX, *folder.glob(_OUR_FILES)]:
            old.unlink(missing_ok=True)
        for number, file in enumerate(files):
            os.replace(work / str(number), folder / file)
        os.replace(work / INDEX, folder / INDEX)


def _files(grads: Gradients) -> Iterator[dict[str, torch.Tensor]]:
    tensors: dict[str, torch.Tensor] = {}
    size = 0
    for name, grad in grads:
        assert grad is not None
        if tensors and size + grad.nbytes > FILE_BYTES:
            yield tensors
            tensors, size = {}, 0
        tensors[_KEY_OF.get(name, name)] = grad.cpu()
        size += grad.nbytes
    yield tensors


def _check_holds_no_weights(folder: Path) -> None:
    """Loaders would prefer our index to the weights."""
    has_config = any((folder / name).exists() for name in _MODEL_CONFIGS)
    if found := sorted(path.name for path in folder.glob("*") if _is_weights(path, has_config)):
        raise FileExistsError(f"it holds a model's weights ({listing(found, most=3)}). Choose another folder.")


def _is_weights(path: Path, has_config: bool) -> bool:
    if path.name == INDEX:
        try:
            return not _CONTENT.items() <= json.loads(path.read_bytes())["metadata"].items()
        except (ValueError, LookupError, TypeError, AttributeError):
            return True
    if path.match(_OUR_FILES) or path.name == "training_args.bin":
        return False
    suffix = Path(path.name.removesuffix(".index.json")).suffix.lower()
    return suffix in _WEIGHT_SUFFIXES or (
        suffix in _TENSOR_SUFFIXES and (has_config or bool(_TELLING_NAME.search(path.name)))
    )
