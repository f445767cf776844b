"""Writes authors.json: what the authors' own code drafts with tiny heads, and how it stores them.

    pip install --no-deps --target AUTHORS eagle-llm==1.2.1 specforge==0.2.0 speculators==0.9.0 \\
        dflash==0.1.0 loguru pydantic-settings python-dotenv
    PYTHONPATH=AUTHORS python -m tests.models.heads.record

MTP's authors publish weights alone, so those heads run as transformers' `MtpLayer`.
"""

import json
import re
import sys
from unittest.mock import MagicMock

import torch
import transformers

from tests.models.heads.tiny import (
    ANSWER,
    DRAFT_VOCAB,
    DRAFTS,
    PROMPTS,
    RECORD,
    SHAPE,
    make_target,
    seeded,
)

sys.modules["speculators.train.data"] = MagicMock()  # it needs packages that only training uses
ONE_LAYER = SHAPE | {"num_hidden_layers": 1, "rms_norm_eps": 1e-5}
TARGET_OWNS = "verifier_lm_head", "verifier_norm"


def seed(model, without=()):
    """Returns the shapes of the tensors that a checkpoint holds."""
    shapes = {n: list(x.shape) for n, x in model.state_dict().items() if not n.startswith(without)}
    model.eval().load_state_dict({name: seeded(name, s) for name, s in shapes.items()}, False)
    return shapes


def widen(model, logits):
    """Logits over the target's vocabulary."""
    whole = logits.new_full((*logits.shape[:-1], len(model.t2d)), -torch.inf)
    whole[..., torch.arange(len(model.d2t)) + model.d2t] = logits
    return whole


def chain(step, ids, states):
    """With no cache: `step` maps all ids and states so far to logits and next states."""
    drafts, ids = [], ids[:, 1:]
    for _ in range(DRAFTS):
        logits, following = step(ids, states)
        drafts.append(logits[0, -1])
        ids = torch.cat([ids, logits[:, -1:].argmax(-1)], 1)
        states = torch.cat([states, following[:, -1:]], 1)
    return torch.stack(drafts)


def joined(hidden, layers):
    return torch.cat([hidden[layer] for layer in layers], -1)


def causal(length):
    return torch.full((1, 1, length, length), -torch.inf).triu(1)


def eagle(target):
    from eagle.model.cnets import Model

    config = ONE_LAYER | {"architectures": ["LlamaForCausalLM"], "model_type": "llama"}
    entries = {"pad_token_id": 0, "pretraining_tp": 1, "rope_scaling": None, "hidden_act": "silu"}
    model = Model(type("Config", (), config | entries))

    def step(ids, states):
        following = model(states, input_ids=ids)
        return target.lm_head(following), following

    return config, seed(model), lambda ids, hidden: chain(step, ids, hidden[-1])


def specforge(target):
    from specforge.modeling.draft.llama3_eagle import LlamaForCausalLMEagle3

    config = ONE_LAYER | {"draft_vocab_size": DRAFT_VOCAB, "head_dim": 16, "model_type": "llama"}
    config["architectures"] = ["LlamaForCausalLMEagle3"]
    model = LlamaForCausalLMEagle3(transformers.LlamaConfig.from_dict(dict(config)))

    def step(ids, states):
        embedded, length = target.model.embed_tokens(ids), ids.shape[1]
        following = model.backbone(
            embedded, states, None, causal(length), torch.arange(length)[None]
        )
        return widen(model, model.compute_logits(following)), following

    def draft(ids, hidden):
        return chain(step, ids, model.project_hidden_states(joined(hidden, (2, 4, 5))))

    return config, seed(model, ("embed_tokens",)), draft


def speculators_eagle3(target):
    from speculators.models.eagle3 import Eagle3DraftModel, Eagle3SpeculatorConfig

    config = Eagle3SpeculatorConfig(
        transformer_layer_config=transformers.Qwen3Config(**SHAPE, head_dim=32),
        draft_vocab_size=DRAFT_VOCAB,
        eagle_aux_hidden_state_layer_ids=[0, 7],
        norm_before_residual=True,
        norm_before_fc=True,
        norm_output=True,
    )
    return _speculators_eagle3(Eagle3DraftModel, config)


def speculators_fc_norm(target):
    from speculators.models.eagle3 import Eagle3DraftModel, Eagle3SpeculatorConfig

    config = Eagle3SpeculatorConfig(
        transformer_layer_config=transformers.LlamaConfig(**ONE_LAYER, attention_bias=True),
        draft_vocab_size=DRAFT_VOCAB,
        eagle_aux_hidden_state_layer_ids=[6, 1, 3],
        fc_norm=True,
    )
    return _speculators_eagle3(Eagle3DraftModel, config)


def _speculators_eagle3(kind, config):
    stored = json.loads(config.to_json_string())
    config.transformer_layer_config._attn_implementation = "eager"
    model, outputs = kind(config), []
    model.lm_head.register_forward_hook(lambda module, inputs, logits: outputs.append(logits))

    def draft(ids, hidden):
        """Its forward pass is that of training, so each draft is fed back as the true text."""
        taps = joined(hidden, config.eagle_aux_hidden_state_layer_ids)
        last, drafts, ids = taps.shape[1] - 1, [], ids[:, 1:]
        for depth in range(DRAFTS):
            padded = torch.nn.functional.pad(taps, (0, 0, 0, depth))
            model(padded, ids, torch.zeros_like(ids), ttt_steps=depth + 1)
            drafts.append(widen(model, outputs[-1][0, last]))
            ids = torch.cat([ids, drafts[-1].argmax().view(1, 1)], 1)
        return torch.stack(drafts)

    return stored, seed(model, TARGET_OWNS), draft


def zlab(target):
    from dflash.model import DFlashDraftModel

    config = SHAPE | {
        "architectures": ["DFlashDraftModel"], "model_type": "qwen3", "head_dim": 16,
        "num_hidden_layers": 3, "block_size": 8, "num_target_layers": 8,
        "layer_types": ["full_attention", "sliding_attention", "full_attention"],
        "use_sliding_window": True, "sliding_window": 9, "dflash_config": {"mask_token_id": 7},
    }  # fmt: skip
    model = DFlashDraftModel(transformers.Qwen3Config.from_dict(dict(config)))

    def draft(ids, hidden):
        block = torch.cat([ids[:, -1:], torch.full((1, DRAFTS), model.mask_token_id)], 1)
        output = model(
            position_ids=torch.arange(ids.shape[1] + DRAFTS)[None],
            noise_embedding=target.model.embed_tokens(block),
            target_hidden=sys.modules["dflash.model"].extract_context_feature(
                hidden, model.target_layer_ids
            ),
        )
        return model.compute_logits(output[0, 1:], target.lm_head)

    return config, seed(model), draft


def speculators_dflash(target):
    from speculators.models.dflash import DFlashDraftModel, DFlashSpeculatorConfig

    config = DFlashSpeculatorConfig(
        transformer_layer_config=transformers.Qwen3Config(**SHAPE, head_dim=16),
        draft_vocab_size=DRAFT_VOCAB,
        block_size=DRAFTS,
        aux_hidden_state_layer_ids=[1, 6],
        mask_token_id=9,
        sample_from_anchor=True,
    )
    stored = json.loads(config.to_json_string())
    config.transformer_layer_config._attn_implementation = "eager"
    model = DFlashDraftModel(config)

    def draft(ids, hidden):
        anchor, ids = ids.shape[1] - 1, torch.nn.functional.pad(ids, (0, DRAFTS))
        taps = torch.nn.functional.pad(joined(hidden, (1, 6)), (0, 0, 0, DRAFTS + 1))
        chosen = torch.arange(ids.shape[1])[None] == anchor
        output = model._backbone_forward(taps, ids, chosen, taps[..., :64], ids * 0, max_anchors=1)
        return widen(model, output[1][0])

    return stored, seed(model, TARGET_OWNS), draft


def mtp(target):
    from transformers.modeling_layers import MtpLayer

    layer = MtpLayer(target.config, type(target.model.layers[1]), type(target.model.norm), 1).eval()
    if target.config.model_type == "deepseek_v3":
        prefix, names = "model.layers.2.", {"mtp_block.": "", "post_norm": "shared_head.norm"}
        shapes = {
            f"{prefix}{name}.weight": [320, 64] for name in ("embed_tokens", "shared_head.head")
        }
    else:
        prefix, shapes = "mtp.", {}
        names = {"mtp_block": "layers.0", "post_norm": "norm", "eh_proj": "fc"}
        names |= {"enorm": "pre_fc_norm_embedding", "hnorm": "pre_fc_norm_hidden"}

    def fill(name, weight):
        shapes[name] = list(weight.shape)
        weight.copy_(seeded(name, weight.shape))

    for name, weight in layer.state_dict().items():
        name = prefix + re.sub(f"^({'|'.join(names)})", lambda found: names[found[0]], name)
        stem, _, last = name.rpartition(".")
        if parts := {"gate_up_proj": ["gate", "up"], "down_proj": ["down"]}.get(last):
            for expert, matrices in enumerate(weight):  # published one by one
                for part, matrix in zip(parts, matrices.chunk(len(parts)), strict=True):
                    fill(f"{stem}.{expert}.{part}_proj.weight", matrix)
        else:
            fill(name, weight)

    def step(ids, states):
        positions = torch.arange(ids.shape[1])[None]
        places = positions.expand(3, 1, -1) if "3_5" in target.config.model_type else positions
        turns, embedded = target.model.rotary_emb(states, places), target.model.embed_tokens(ids)
        following = layer(embedded, states, turns, causal(ids.shape[1]), positions, None)
        return target.lm_head(following), following

    return None, shapes, lambda ids, hidden: chain(step, ids, hidden[-1])


CASES = {
    "eagle": ("eagle", "llama", eagle),
    "eagle3 specforge": ("eagle3", "llama", specforge),
    "eagle3 speculators": ("eagle3", "llama", speculators_eagle3),
    "eagle3 fc_norm": ("eagle3", "llama", speculators_fc_norm),
    "dflash z-lab": ("dflash", "llama", zlab),
    "dflash speculators": ("dflash", "llama", speculators_dflash),
    "mtp deepseek_v3": ("mtp", "deepseek_v3", mtp),
    "mtp qwen3_5": ("mtp", "qwen3_5_text", mtp),
    "mtp qwen3_5_moe": ("mtp", "qwen3_5_moe_text", mtp),
    "mtp qwen3_next": ("mtp", "qwen3_next", mtp),
}


@torch.no_grad()
def record(method, family, make):
    """`drafts[p][n]` follows n + 1 tokens of the answer to prompt p: its tokens, then logits."""
    target = make_target(family)
    config, tensors, draft = make(target)
    answers, drafts = [], []
    for prompt in PROMPTS:
        ids = torch.tensor([prompt])
        drafts.append([])
        for _ in range(ANSWER):
            output = target(ids, output_hidden_states=True, use_cache=False)
            ids = torch.cat([ids, output.logits[:, -1:].argmax(-1)], 1)
            peaks, tokens = draft(ids, output.hidden_states).max(-1)
            drafts[-1].append(tokens.tolist() + [round(peak, 4) for peak in peaks.tolist()])
        answers.append(ids[0, len(prompt) :].tolist())
    entries = method, family, config, tensors, answers, drafts
    return dict(
        zip(("method", "target", "config", "tensors", "answers", "drafts"), entries, strict=True)
    )


if __name__ == "__main__":
    lines = [f"{json.dumps(name)}: {json.dumps(record(*case))}" for name, case in CASES.items()]
    RECORD.write_text("{\n" + ",\n".join(lines) + "\n}\n")
