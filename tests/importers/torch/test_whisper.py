"""examples/transcribe.py: Whisper as one bundle, whose tokens in the C player are those of `transformers`."""

import sys
from pathlib import Path

import numpy as np
import pytest

import cubepy as cb
from tests.deploy import players

torch = pytest.importorskip("torch")

SPEECH = Path("/usr/share/pocketsphinx/test/data/librivox/sense_and_sensibility_01_austen_64kb-0880.wav")


def played(path, recordings, count):
    calls = [call for x in recordings for call in (("start", {"audio": x}), *[("step", {})] * (count - 1))]
    results = players.find("vulkan").run(path, [players.Call(*call) for call in calls])
    assert not [each for each in results if isinstance(each, players.Failure)]
    return np.reshape([each["output"] for each in results], (-1, count)).tolist()


def features(extractor, audio):
    return extractor(audio, sampling_rate=16000, return_tensors="pt").input_features


def test_a_small_one_with_random_weights(cpu, rng, tmp_path):
    transformers = pytest.importorskip("transformers")
    from examples import transcribe

    torch.manual_seed(0)
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 16}
    config = transformers.WhisperConfig(
        **{f"{part}_{name}": size for part in ("encoder", "decoder") for name, size in sizes.items()},
        **dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id"), 0),
        vocab_size=64, num_mel_bins=8, d_model=16, max_source_positions=50, max_target_positions=12, init_std=0.6,
    )  # fmt: skip
    whisper, prompt = transformers.WhisperForConditionalGeneration(config).eval(), [1, 2]
    never, not_first = list(range(0, 64, 3)), list(range(1, 64, 3))
    whisper.generation_config.suppress_tokens, whisper.generation_config.begin_suppress_tokens = never, not_first
    extractor = transformers.WhisperFeatureExtractor(feature_size=8, chunk_length=1)
    recordings = [rng.normal(0, 0.3, 16000).astype(np.float32), np.sin(np.arange(16000, dtype=np.float32) / 3) / 9]
    expected = []
    for audio in recordings:
        tokens = list(prompt)
        for step in range(8):
            scores = whisper(features(extractor, audio), decoder_input_ids=torch.tensor([tokens])).logits[0, -1]
            scores[never + not_first * (step == 0)] = -torch.inf
            tokens.append(scores.argmax().item())
        expected.append(tokens[len(prompt) :])
    assert expected[0] != expected[1] and len(set(expected[0] + expected[1])) > 3

    transcribe.export(whisper, extractor, prompt, path := tmp_path / "small.cube")
    assert played(path, recordings, 8) == expected
    assert list(transcribe.transcribe(cb.deploy.load(path), recordings[1], 0, 8)) == expected[1]


@pytest.mark.exhaustive
def test_whisper_tiny_transcribes_a_spoken_sentence(vulkan, tmp_path, monkeypatch, capfd):
    transformers = pytest.importorskip("transformers")
    from examples import transcribe

    if not SPEECH.exists():
        pytest.skip("the recording is in Debian's pocketsphinx-testdata")
    processor = transformers.WhisperProcessor.from_pretrained(transcribe.NAME)
    whisper = transformers.WhisperForConditionalGeneration.from_pretrained(transcribe.NAME)
    audio = transcribe.read_audio(str(SPEECH), processor.feature_extractor.n_samples)
    (expected,) = whisper.generate(features(processor.feature_extractor, audio), language="en", task="transcribe")
    expected = [token for token in expected.tolist() if token < processor.tokenizer.eos_token_id]
    text = processor.tokenizer.decode(expected)
    assert "young man" in text

    monkeypatch.setattr(sys, "argv", ["transcribe.py", str(SPEECH), "--bundle", str(path := tmp_path / "tiny.cube")])
    transcribe.main()
    assert capfd.readouterr().out == f"{text}\n"
    assert played(path, [audio], len(expected) + 1) == [[*expected, processor.tokenizer.eos_token_id]]
    print(f"{path.stat().st_size:,} bytes:{text}")
