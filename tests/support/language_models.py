"""Tiny transformers models, and inputs and outputs for any model."""

import torch
import transformers

TEXT = {"vocab_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "hidden_size": 8}


def llama():
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(intermediate_size=12, **TEXT))


def bert():
    return transformers.BertForMaskedLM(transformers.BertConfig(intermediate_size=12, **TEXT))


def gpt2():
    config = transformers.GPT2Config(n_inner=12, bos_token_id=0, eos_token_id=0, **TEXT)
    return transformers.GPT2LMHeadModel(config)


def example_for(model, device="cpu"):
    if isinstance(model, transformers.PreTrainedModel):
        # As many tokens as hidden units, so that a wrong axis raises no error.
        return torch.randint(32, (2, 12), device=device)
    return torch.randn(4, 3, 32, 32, device=device)


def logits(model, x):
    torch.manual_seed(0)  # for dropout
    output = model(x)
    return getattr(output, "logits", output)
