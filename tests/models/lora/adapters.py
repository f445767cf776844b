"""Seeded adapters that peft writes, and peft's own model as the reference for them."""

import warnings

import peft
import torch

from tests.matching import Reference

SEVEN = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]


class Tuned(Reference):
    """Saves an adapter that changes the answers of the model in `base`, or of `model`."""

    def __init__(self, base, folder, seed=0, model=None, **config):
        with warnings.catch_warnings(action="ignore"):
            self.model = peft.get_peft_model(
                model or Reference(base).model, peft.LoraConfig(**config)
            )
            generator = torch.Generator().manual_seed(seed)
            for name, weight in self.model.named_parameters():
                if "lora_" in name:
                    weight.data.normal_(0, 0.08, generator=generator)
            self.model.eval().save_pretrained(folder)
        self.folder = folder
