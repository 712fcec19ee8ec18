"""transformers, accelerate and PEFT. Importing this package imports none of them."""
