"""LoRA adapters as peft saves them. `files` and `fitting` need no torch."""
