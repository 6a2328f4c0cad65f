"""Makes Whisper, from Hugging Face (151 MB), one bundle with its cache inside, and transcribes a WAV file with it."""

import argparse
import wave
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch.nn import functional as F

import cubepy as cb

NAME = "openai/whisper-tiny"


class Transcriber(torch.nn.Module):
    """Given audio, it starts a text. Given nothing, it goes on. Either way it returns the likeliest next token."""

    def __init__(self, whisper: Any, extractor: Any, prompt: list[int]) -> None:
        super().__init__()
        self.encoder, self.decoder, self.prompt = whisper.model.encoder, whisper.model.decoder, prompt
        config, rules, size = whisper.config, whisper.generation_config, extractor.n_fft
        self.heads, self.hop = config.decoder_attention_heads, extractor.hop_length
        waves = torch.fft.rfft(torch.eye(size)).T * torch.hann_window(size)
        self.waves = torch.nn.Buffer(torch.cat([waves.real, waves.imag])[:, None])
        self.mel = torch.nn.Buffer(torch.tensor(extractor.mel_filters.T, dtype=torch.float32))
        words = torch.arange(config.vocab_size)
        self.never = torch.nn.Buffer(torch.isin(words, torch.tensor(rules.suppress_tokens)))
        self.not_first = torch.nn.Buffer(torch.isin(words, torch.tensor(rules.begin_suppress_tokens)))
        # The buffers that `forward` writes become the bundle's state.
        self.token, self.length = (torch.nn.Buffer(torch.zeros(1, dtype=torch.long)) for _ in range(2))
        self.caches = torch.nn.ModuleList(torch.nn.Module() for _ in self.decoder.layers)
        for cache in self.caches:
            for name, length in (("text", config.max_target_positions), ("audio", config.max_source_positions)):
                for part in ("keys", "values"):
                    cache.register_buffer(f"{name}_{part}", torch.zeros(length, config.d_model))

    def spectrogram(self, audio: torch.Tensor) -> torch.Tensor:
        padded = F.pad(audio[None], [self.waves.shape[-1] // 2] * 2, "reflect")
        real, imaginary = F.conv1d(padded[None], self.waves, stride=self.hop)[..., :-1].chunk(2, 1)
        levels = (self.mel @ (real**2 + imaginary**2)).clamp(min=1e-10).log10()
        return (levels.maximum(levels.max() - 8) + 4) / 4

    def attend(self, layer: Any, x: torch.Tensor, keys: Any, values: Any, mask: Any = None) -> Any:
        q, k, v = (
            each.unflatten(1, (self.heads, -1)).transpose(0, 1)[None] for each in (layer.q_proj(x), keys, values)
        )
        return layer.out_proj(F.scaled_dot_product_attention(q, k, v, mask)[0].transpose(0, 1).flatten(1))

    def forward(self, audio: torch.Tensor | None = None) -> torch.Tensor:
        tokens, banned = self.token, self.never
        if audio is not None:
            heard = self.encoder(self.spectrogram(audio)).last_hidden_state[0]
            for layer, cache in zip(self.decoder.layers, self.caches, strict=True):
                cache.get_buffer("audio_keys").copy_(layer.encoder_attn.k_proj(heard))
                cache.get_buffer("audio_values").copy_(layer.encoder_attn.v_proj(heard))
            tokens, banned = torch.tensor(self.prompt), self.never | self.not_first
            self.length.zero_()
        places = self.length + torch.arange(len(tokens))
        x = self.decoder.embed_tokens(tokens) + self.decoder.embed_positions.weight[places]
        for layer, cache in zip(self.decoder.layers, self.caches, strict=True):
            keys, values, *audio_cache = cache.buffers()
            own, normed = layer.self_attn, layer.self_attn_layer_norm(x)
            keys[places], values[places] = own.k_proj(normed), own.v_proj(normed)
            x = x + self.attend(own, normed, keys, values, torch.arange(len(keys)) <= places[:, None])
            x = x + self.attend(layer.encoder_attn, layer.encoder_attn_layer_norm(x), *audio_cache)
            x = x + layer.fc2(layer.activation_fn(layer.fc1(layer.final_layer_norm(x))))
        scores = F.linear(self.decoder.layer_norm(x[-1:]), self.decoder.embed_tokens.weight)
        self.token.copy_(scores.masked_fill(banned, -torch.inf).argmax(1))
        self.length.add_(len(tokens))
        return self.token.clone()


def export(whisper: Any, extractor: Any, prompt: list[int], path: str) -> None:
    net = cb.deploy.load_torch(Transcriber(whisper, extractor, prompt).eval())
    examples = {"start": np.zeros(extractor.n_samples, np.float32), "step": ()}
    cb.deploy.export({"start": lambda audio: net(audio), "step": lambda: net()}, examples, path)


def read_audio(path: str, length: int) -> Any:
    """Padded with silence."""
    with wave.open(path) as file:
        if (file.getnchannels(), file.getsampwidth(), file.getframerate()) != (1, 2, 16000):
            raise SystemExit(f"{path} must have one channel of 16-bit samples, at 16 kHz")
        if file.getnframes() > length:
            raise SystemExit(f"{path} is longer than the {length // 16000} seconds that the model hears")
        samples = np.frombuffer(file.readframes(length), "<i2")
    return np.pad(samples / 32768, (0, length - len(samples))).astype(np.float32)


def transcribe(bundle: cb.deploy.Bundle, audio: Any, end: int, limit: int) -> Iterator[int]:
    for number in range(limit):
        if (token := (bundle["step"]() if number else bundle["start"](audio)).item()) == end:
            return
        yield token


def main() -> None:
    from transformers import WhisperForConditionalGeneration, WhisperProcessor

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("speech", help="a WAV file of English speech: mono, 16 bits, 16 kHz, up to 30 seconds")
    parser.add_argument("--bundle", metavar="FILE", default="whisper.cube")
    options = parser.parse_args()
    processor: Any = WhisperProcessor.from_pretrained(NAME)
    extractor, tokenizer = processor.feature_extractor, processor.tokenizer
    audio, whisper = (
        read_audio(options.speech, extractor.n_samples),
        WhisperForConditionalGeneration.from_pretrained(NAME),
    )
    prompt = tokenizer.convert_tokens_to_ids(["<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>"])
    export(whisper, extractor, prompt, options.bundle)
    limit = whisper.config.max_target_positions - len(prompt)
    print(tokenizer.decode(list(transcribe(cb.deploy.load(options.bundle), audio, tokenizer.eos_token_id, limit))))


if __name__ == "__main__":
    main()
