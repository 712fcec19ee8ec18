"""`deepspeed-ext verify`: checks and times the engine on the user's own devices."""
