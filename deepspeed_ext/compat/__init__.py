"""The private names of DeepSpeed's that the package relies on, and the differences between its releases."""

from .names import check_deepspeed

# Before any module imports a name that another DeepSpeed may lack.
check_deepspeed()
