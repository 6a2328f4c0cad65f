"""`transformers` architectures and pretrained models, against PyTorch."""

import warnings

import numpy as np
import pytest

import cubepy as cb
from tests import rigs

torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")

from tests.importers.torch import architectures  # noqa: E402

IN_CI = ("BloomForCausalLM",)
PRETRAINED = {
    "microsoft/resnet-50": "AutoModelForImageClassification",
    "google/vit-base-patch16-224": "AutoModelForImageClassification",
    "facebook/dinov2-small": "AutoModel",
    "facebook/detr-resnet-50": "AutoModelForObjectDetection",
    "dslim/bert-base-NER": "AutoModelForTokenClassification",
    "facebook/wav2vec2-base-960h": "AutoModelForCTC",
    "google-t5/t5-small": "AutoModelForSeq2SeqLM",
}


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=[pytest.mark.exhaustive] * (name not in IN_CI)) for name in architectures.ARCHITECTURES],
)
def test_an_architecture_matches_in_outputs_and_gradients(name, cpu):
    architectures.assert_matches(*architectures.build(name))


def example_for(name, model):
    if model.main_input_name == "pixel_values":
        from skimage import data

        picture = torch.tensor(data.astronaut()[:448:2, :448:2]).permute(2, 0, 1)[None]
        return {"pixel_values": (picture / 255 - 0.45) / 0.23}
    if model.main_input_name == "input_values":
        seconds = torch.arange(16000)[None] / 16000
        return {"input_values": torch.sin(900 * seconds * (1 + seconds)) * torch.sin(20 * seconds)}
    sentences = ["Ada Lovelace wrote to Charles Babbage from London.", "It rained."]
    inputs = dict(transformers.AutoTokenizer.from_pretrained(name)(sentences, padding=True, return_tensors="pt"))
    return inputs | ({"decoder_input_ids": inputs["input_ids"][:, :5]} if "t5" in name else {})


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", PRETRAINED)
def test_a_pretrained_model_matches(name, cpu):
    try:
        model = getattr(transformers, PRETRAINED[name]).from_pretrained(name).eval()
    except OSError:
        rigs.lacking(name, "let this machine reach Hugging Face")
    except ImportError:
        rigs.lacking(name, "run `pip install timm`")
    inputs = example_for(name, model)
    with torch.no_grad(), cb.no_grad(), warnings.catch_warnings(action="ignore"):
        expected, found = model(**inputs), cb.deploy.load_torch(model, inputs)(**inputs)
    compared = [key for key in expected if isinstance(expected[key], torch.Tensor)]
    assert compared
    for key in compared:
        wanted = expected[key].numpy()
        error = np.abs(found[key].numpy() - wanted).max() / np.ptp(wanted)
        print(f"{name}: {key} is off by {error:.1e} of its range")
        assert error < 1e-3
