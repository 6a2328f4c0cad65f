"""SmolLM2-135M-Instruct, beside `transformers` and llama.cpp. Run with `--exhaustive -s` to see the perplexities."""

import re
import shutil
import subprocess
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import pytest

import cubepy as cb
from cubepy import llm, nn
from tests.llm import tiny

pytestmark = pytest.mark.exhaustive

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
MESSAGES = [{"role": "user", "content": "Explain why the sky is blue, in a few sentences."}]
TEXT = " ".join((topics["objects"] + topics["naming"] + topics["exceptions"]).split())
CHUNKS, CHUNK = 4, 512


@pytest.fixture(scope="module")
def folder():
    from huggingface_hub import hf_hub_download

    llm.load(NAME, device="cpu")
    return Path(hf_hub_download(NAME, "config.json")).parent


@pytest.mark.parametrize("target", ["cpu", "vulkan"])
def test_f32_writes_the_greedy_tokens_of_transformers(request, target, torch):
    import transformers

    request.getfixturevalue(target)
    tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
    prompt = tokenizer.apply_chat_template(MESSAGES, add_generation_prompt=True, return_dict=False)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)
    expected = theirs.generate(torch.tensor([prompt]), max_new_tokens=50)[0, len(prompt) :].tolist()
    model = llm.load(NAME, weights="f32", context=128)
    assert model.tokenizer.encode_chat(MESSAGES) == prompt and len(expected) == 50
    assert [token for (token,) in model.generate_tokens([prompt], max_tokens=50, temperature=0)] == expected


def llama_cpp(program, *arguments):
    if shutil.which(program) is None:
        pytest.skip("agreement with llama.cpp: put conda-forge's llama.cpp on the PATH")
    done = subprocess.run([program, *map(str, arguments)], capture_output=True, text=True, errors="replace", check=True)
    return done.stdout + done.stderr


@pytest.fixture(scope="module")
def original(folder, tmp_path_factory):
    return tiny.write_gguf(tmp_path_factory.mktemp("smollm") / "BF16.gguf", folder, "BF16", pre="smollm")


def quantized(original, kind, *options):
    llama_cpp("llama-quantize", *options, original, path := original.with_name(f"{kind}{len(options)}.gguf"), kind, 1)
    return path


def perplexity(model):
    """As llama.cpp measures it: over the second half of each chunk."""
    losses = []
    for tokens in np.reshape(model.tokenizer.encode(TEXT)[: CHUNKS * CHUNK], (CHUNKS, CHUNK)):
        logits = model(tokens[None])[0, CHUNK // 2 : -1]
        losses.append(nn.functional.cross_entropy(logits, cb.tensor(tokens[CHUNK // 2 + 1 :])).item())
    return np.exp(np.mean(losses))


def test_the_vocabulary_in_gguf_gives_the_same_tokens(cpu, folder, original):
    text = TEXT + "<|im_start|>It's  12345.6\n\n\tné 世界 🙂<|im_end|>  "
    assert llm.load(original).tokenizer.encode(text) == llm.load(folder).tokenizer.encode(text)


@pytest.mark.parametrize("kind", ["Q4_0", "Q4_K_M", "Q8_0"])
def test_perplexity_is_that_of_llama_cpp(cpu, original, kind):
    path = quantized(original, kind)
    options = "-c", CHUNK, "-b", CHUNK, "--chunks", CHUNKS, "-t", 1, "-dev", "none", "--no-escape", "--no-warmup"
    theirs = float(re.search(r"PPL = ([\d.]+)", llama_cpp("llama-perplexity", "-m", path, "-p", TEXT, *options))[1])
    ours = perplexity(llm.load(path))
    print(f"{kind}: {ours:.3f}, and llama.cpp {theirs:.3f}")
    assert ours == pytest.approx(theirs, rel=0.01)


def test_int4_is_no_worse_than_q4_0_of_its_size(cpu, folder, original):
    models = llm.load(folder, weights="int4"), llm.load(quantized(original, "Q4_0", "--pure"))
    sizes = [sum(each.size * each.dtype.size for each in (*x.parameters(), *x.buffers())) for x in models]
    ours, theirs = map(perplexity, models)
    print(f"int4: {ours:.3f} in {sizes[0]:,} bytes, and Q4_0 {theirs:.3f} in {sizes[1]:,}")
    assert ours <= theirs and sizes[0] <= sizes[1]
