"""Draft heads: a few layers that guess a target's next tokens from its hidden states."""
