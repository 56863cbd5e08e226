"""What pretrained models keep straight after `replace_activations`, with and without `match=True`.

    python -m benchmarks.matching

The models come from Hugging Face. The images are crops of scikit-learn's two sample photographs, and the
texts are from Python's own documentation. The matched values were chosen on other inputs.
"""

import argparse
import copy
import warnings
from collections.abc import Callable
from functools import partial
from pydoc_data.topics import topics

import timm
import torch
import transformers
from sklearn.datasets import load_sample_images
from tabulate import tabulate
from torch import Tensor, nn
from torchvision.transforms import v2

from tanhexp_cuda import replace_activations

CLASSIFIERS = {
    "timm/resnet18.a1_in1k": "ReLU",
    "timm/resnet50.a1_in1k": "ReLU",
    "microsoft/resnet-50": "ReLU",
    "google/vit-base-patch16-224": "GELU",
    "timm/convnext_tiny.fb_in1k": "GELU",
    "timm/mobilenetv2_100.ra_in1k": "ReLU6",
    "timm/efficientnet_b0.ra_in1k": "SiLU",
    "timm/mobilenetv3_small_100.lamb_in1k": "Hardswish",
}
LANGUAGE_MODELS = {"distilbert/distilgpt2": "GELU", "HuggingFaceTB/SmolLM2-135M-Instruct": "SiLU"}
TOPICS = ("exceptions", "objects", "import", "debugger", "formatstrings", "function", "truth", "types")
TOKENS_PER_TEXT = 200


def crops(count: int, size: int) -> Tensor:
    photographs = [torch.tensor(image).permute(2, 0, 1) / 255 for image in load_sample_images().images]
    crop = v2.RandomResizedCrop(size, scale=(0.05, 0.6))
    torch.manual_seed(0)
    return torch.stack([crop(photographs[index % 2]) for index in range(count)])


def variants(model: nn.Module, score: Callable[[nn.Module], Tensor], *matches: bool) -> list[Tensor]:
    """The model's own score, then that of a converted copy for each value of `match`."""
    with torch.no_grad(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "replace_activations could")
        return [score(model), *(score(replace_activations(copy.deepcopy(model), match=m)) for m in matches)]


def agreement(name: str, images: Tensor, *matches: bool) -> list[float]:
    """The share of images whose top-1 answer stays."""
    if name.startswith("timm/"):
        model = timm.create_model(f"hf_hub:{name}", pretrained=True).eval()
        images = v2.Normalize(model.pretrained_cfg["mean"], model.pretrained_cfg["std"])(images)
    else:
        model = transformers.AutoModelForImageClassification.from_pretrained(name)
        processor = transformers.AutoImageProcessor.from_pretrained(name)
        images = v2.Normalize(processor.image_mean, processor.image_std)(images)

    def answers(model: nn.Module) -> Tensor:
        outputs = [model(batch) for batch in images.split(16)]
        return torch.cat([getattr(output, "logits", output).argmax(1) for output in outputs])

    own, *converted = variants(model, answers, *matches)
    return [(theirs == own).float().mean().item() for theirs in converted]


def perplexities(name: str, names_of_topics: tuple[str, ...], *matches: bool) -> list[Tensor]:
    """For the model and each converted copy, the perplexity of each text."""
    tokenize = partial(transformers.AutoTokenizer.from_pretrained(name), return_tensors="pt", truncation=True)
    texts = [
        tokenize(" ".join(topics[t].split()), max_length=TOKENS_PER_TEXT).input_ids for t in names_of_topics
    ]
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    return variants(model, lambda m: torch.stack([m(t, labels=t).loss.exp() for t in texts]), *matches)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--images", type=int, default=100)
    images = crops(parser.parse_args().images, 224)

    rows = [
        [name, kind, *(f"{share:.0%}" for share in agreement(name, images, False, True))]
        for name, kind in CLASSIFIERS.items()
    ]
    print(tabulate(rows, ["Top-1 answers kept", "Activation", "alpha=1", "`match=True`"], "github"), "\n")

    rows = []
    for name, kind in LANGUAGE_MODELS.items():
        scores = perplexities(name, TOPICS, False, True)
        means = [score.log().mean().exp() for score in scores]
        low, high = (scores[2] / scores[0] - 1).aminmax()
        change = f"{means[2] / means[0] - 1:+.0%} ({low:+.0%} to {high:+.0%})"
        rows.append([name, kind, *(f"{mean:,.1f}" for mean in means), change])
    headers = ["Perplexity", "Activation", "Its own", "alpha=1", "`match=True`", "Change (range over texts)"]
    print(tabulate(rows, headers, "github", disable_numparse=True))


if __name__ == "__main__":
    main()
