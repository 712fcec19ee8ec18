"""`deepspeed-ext plan`: trains the real engine for two updates on a hollow device, and counts the bytes."""
