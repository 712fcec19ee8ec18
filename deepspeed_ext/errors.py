"""The package's errors. docs/errors.md says what to do about each."""

from .log import escaped


class DeepSpeedExtError(RuntimeError):
    """Base class of the package's errors."""

    def __str__(self) -> str:
        return "\n".join(map(escaped, super().__str__().split("\n")))


class ArgumentError(DeepSpeedExtError, ValueError):
    """A wrong name, shape or value was passed."""


class ConfigError(DeepSpeedExtError, ValueError):
    """The config cannot be read, or holds a wrong key or value."""


class KernelError(DeepSpeedExtError):
    """The native kernels were demanded but cannot be used."""


class NonFiniteError(DeepSpeedExtError):
    """NaN or Inf in the gradients, under `on_nonfinite: "raise"`."""


class RankMismatchError(DeepSpeedExtError):
    """Ranks were about to do different things."""


class UnsupportedError(DeepSpeedExtError):
    """The call cannot be right in this set-up."""


class WindowError(DeepSpeedExtError):
    """The call came at the wrong moment."""
