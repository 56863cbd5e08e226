"""The transformers models in tests/fixtures. The pickles there name `Autoencoder`, so it must stay."""

from functools import partial

import torch
import transformers
from networks import scatter_coefficients
from torch import nn

from tanhexp_cuda import LazyLearnableTanhExp, LearnableTanhExp, TanhExp, replace_activations

TOKENS = torch.tensor([[1, 5, 2, 7]])
# The wide initial weights make the activations show in the output.
SIZES = {"vocab_size": 8, "hidden_size": 4, "num_attention_heads": 1, "initializer_range": 1.0}
BERT = {"num_hidden_layers": 1, "intermediate_size": 3, "max_position_embeddings": 4, **SIZES}


class Autoencoder(transformers.PreTrainedModel):
    """A class of our own, so that its pickles outlive changes in transformers' models."""

    config_class = transformers.ResNetConfig

    def __init__(self, config):
        super().__init__(config)
        self.layers = nn.ModuleList(nn.Linear(4, 4) for _ in range(4))
        self.relu, self.last = nn.ReLU(), nn.GELU()
        self.post_init()

    def _init_weights(self, module):
        pass

    def decode(self, z):
        return self.relu(self.layers[2](self.relu(self.layers[1](z))))

    def forward(self, x):
        return self.last(self.layers[3](self.decode(self.relu(self.layers[0](x)))))


def gpt2():
    config = transformers.GPT2Config(n_positions=4, n_layer=2, bos_token_id=0, eos_token_id=0, **SIZES)
    activations = [LazyLearnableTanhExp, partial(TanhExp, alpha=0.5, a=0.25)]
    return replace_activations(transformers.GPT2LMHeadModel(config), activations, example_inputs=TOKENS)


def with_a_head():
    model = transformers.BertForMaskedLM(transformers.BertConfig(**BERT))
    return replace_activations(model, [LearnableTanhExp, partial(nn.LeakyReLU, 0.5)])


def composite():
    encoder = transformers.BertModel(transformers.BertConfig(**BERT))
    config = transformers.BertConfig(is_decoder=True, add_cross_attention=True, **BERT)
    return transformers.EncoderDecoderModel(
        encoder=replace_activations(encoder, LearnableTanhExp),
        decoder=replace_activations(transformers.BertLMHeadModel(config)),
    )


def write_folder(model, folder, **inputs):
    scatter_coefficients(model.eval()).save_pretrained(folder)
    with torch.no_grad():
        torch.save({"input": inputs, "output": model(**inputs).logits}, folder / "example.pt")


def write_autoencoder(folder):
    """A module for each call and one of torch's activations, in a saved folder and in pickles."""
    model, x = Autoencoder(transformers.ResNetConfig()).eval(), torch.randn(2, 4)
    replace_activations(model, LazyLearnableTanhExp, targets=nn.ReLU, example_inputs=x)
    replace_activations(scatter_coefficients(model), partial(nn.LeakyReLU, 0.5))
    model.save_pretrained(folder)
    torch.save(model, folder / "model.pt")
    unsized = Autoencoder(transformers.ResNetConfig()).eval()
    torch.save(replace_activations(unsized, partial(LazyLearnableTanhExp, dim=1)), folder / "unsized.pt")
    with torch.no_grad():
        outputs = {"output": model(x), "decoded": model.decode(x), "unsized": unsized(x)}
    torch.save({"input": x, **outputs}, folder / "example.pt")


def write(folder):
    write_folder(gpt2(), folder / "pretrained", input_ids=TOKENS)
    write_folder(with_a_head(), folder / "with_a_head", input_ids=TOKENS)
    write_folder(composite(), folder / "composite", input_ids=TOKENS, decoder_input_ids=TOKENS)
    write_autoencoder(folder / "autoencoder")
