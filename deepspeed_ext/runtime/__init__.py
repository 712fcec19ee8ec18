"""The engine and optimizer subclasses: the only code that touches DeepSpeed's private names."""

from .compat import check_deepspeed

# Before any module here imports a name that another DeepSpeed may lack.
check_deepspeed()
