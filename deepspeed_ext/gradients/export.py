"""Writes gradients as safetensors files with the index that Hugging Face loaders read."""

import importlib.util
import json
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch

from ..errors import ArgumentError, DeepSpeedExtError, UnsupportedError
from ..reduction.agreement import Agreement

INDEX = "model.safetensors.index.json"
FILE_BYTES = 1 << 27  # and so the most that the writer holds, unless one gradient is larger
_CONTENT = {"content": "gradients"}

Gradients = Iterator[tuple[str, torch.Tensor | None]]


def check_can_save(folder: object) -> None:
    if not isinstance(folder, str | os.PathLike):
        raise ArgumentError(f"folder must be a path, not a {type(folder).__name__}.")
    if importlib.util.find_spec("safetensors") is None:
        raise UnsupportedError("grads.save() needs the safetensors package: pip install safetensors.")


def save(folder: str | os.PathLike[str], grads: Gradients, is_writer: bool, agreement: Agreement) -> None:
    """Every rank runs `grads` to its end, whatever happens to a writer, and then all learn the outcome."""
    rank = torch.distributed.get_rank()
    target = Path(folder) / f"rank{rank}" if rank else Path(folder)
    problem = None
    if is_writer:
        try:
            _write(target, grads)
        except Exception as error:
            problem = f"rank {rank} could not write to {target}: {error}"
    for _ in grads:
        pass
    if problems := list(filter(None, agreement.collect(problem))):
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
            with path.open("rb") as written:
                os.fsync(written.fileno())

        # The index goes first and comes back last: with it, the folder holds one whole save.
        for old in [folder / INDEX, *folder.glob("gradients-*-of-*.safetensors")]:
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
        tensors[name] = grad.cpu()
        size += grad.nbytes
    yield tensors


def _check_holds_no_weights(folder: Path) -> None:
    index = folder / INDEX
    is_foreign = index.exists() and not _CONTENT.items() <= json.loads(index.read_text()).get("metadata", {}).items()
    if is_foreign or (folder / "model.safetensors").exists():
        raise FileExistsError("it holds a model's weights. Choose another folder.")
