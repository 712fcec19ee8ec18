"""`deepspeed-ext run`: our engine in every Python process that a command starts."""
