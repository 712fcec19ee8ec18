"""`deepspeed-ext verify`: checks and times the engine on the user's own devices."""

MISMATCH, CANNOT_RUN = 1, 2  # exit statuses
