"""transformers, accelerate, PEFT and Lightning. Importing this package imports none of them."""
