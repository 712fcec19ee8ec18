"""Turns recorded token ids back into text."""

from collections.abc import Callable, Sequence

from ..errors import ArgumentError, UnsupportedError


def decoder(name: str) -> Callable[[Sequence[int]], str]:
    try:
        from transformers import AutoTokenizer
    except ImportError as error:
        raise UnsupportedError("--tokenizer needs transformers: pip install transformers.") from error
    try:
        tokenizer = AutoTokenizer.from_pretrained(name)
    except (OSError, ValueError) as error:
        raise ArgumentError(f"Cannot load the tokenizer {name}: {error}") from error

    def decode(ids: Sequence[int]) -> str:
        if max(ids, default=0) >= len(tokenizer):
            return f"<ids up to {max(ids)}, which {name} does not have>"
        return str(tokenizer.decode(list(ids), clean_up_tokenization_spaces=False))

    return decode
