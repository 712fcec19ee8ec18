"""The subclasses of DeepSpeed's engines and optimizers, and what ties our parts to them."""
