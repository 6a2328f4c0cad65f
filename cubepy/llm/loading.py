"""`load`: finds a model's files, and builds it on the device."""

from __future__ import annotations

import math
import numbers
import os
import re
from pathlib import Path

from rich.console import Console
from rich.progress import Progress

import cubepy as cb
from cubepy.errors import (
    ArgumentError,
    CubeError,
    ModelAccessError,
    ModelNotFoundError,
    UnsupportedModelError,
)
from cubepy.llm import folders
from cubepy.llm.architecture import Architecture, from_config
from cubepy.llm.checkpoint import Checkpoint
from cubepy.llm.model import LanguageModel
from cubepy.llm.weights import WIDTHS, WeightLoader

DEFAULT_CONTEXT = 4096


def _download(name: str, progress: bool) -> Path:
    """`owner/model`, or `owner/model/file.gguf`."""
    import huggingface_hub as hub
    from huggingface_hub import errors
    from huggingface_hub.utils import tqdm

    owner, model, *rest = name.split("/", 2)
    repository = f"{owner}/{model}"
    bars = None if progress else type("Hidden", (tqdm,), {"display": lambda *_, **__: None})
    try:
        if rest:
            return Path(hub.hf_hub_download(repository, rest[0], tqdm_class=bars))
        # Another architecture is refused before its weights are fetched.
        from_config(folders.read_settings(Path(hub.hf_hub_download(repository, "config.json", tqdm_class=bars))))
        return Path(hub.snapshot_download(repository, allow_patterns=folders.FILES, tqdm_class=bars))
    except errors.GatedRepoError:
        raise ModelAccessError(f"{name} is gated. Accept its terms on the Hub, and run `hf auth login`.") from None
    except (errors.RepositoryNotFoundError, errors.EntryNotFoundError, errors.HFValidationError) as error:
        raise ModelNotFoundError(
            f"{name} is no file or folder, and the Hub did not give it. A GGUF file there is named as "
            f"owner/model/file.gguf. The Hub's client said: {str(error).strip().splitlines()[0]}"
        ) from None


def _read(source: str, progress: bool) -> Checkpoint:
    path = Path(source).expanduser()
    try:
        if not path.exists():
            is_name = re.fullmatch(r"\w[\w.-]*/[\w.-]+(/.+\.gguf|(?<!\.gguf))", source)
            if not is_name:
                raise ModelNotFoundError(f"there is no file or folder {source}, and a Hub name is like owner/model")
            path = _download(source, progress)
        if path.is_dir():
            return folders.read_folder(path)
        from cubepy.llm.gguf_models import read_gguf

        return read_gguf(path)
    except OSError as error:
        if isinstance(error, CubeError):
            raise
        raise ModelAccessError(f"cannot read {source}: {error}") from None


def _context(context: int | None, architecture: Architecture) -> int:
    longest = architecture.max_positions
    if context is None:
        return min(DEFAULT_CONTEXT, longest)
    if architecture.rotary.dynamic and context > longest:
        raise UnsupportedModelError(
            f"this model's dynamic rotary scaling changes beyond {longest} tokens, which would spoil the cached keys. "
            f"Pass a context of at most {longest}."
        )
    return int(context)


def load(
    source: str | os.PathLike[str],
    *,
    weights: str | None = None,
    context: int | None = None,
    device: cb.Device | str | None = None,
    progress: bool = True,
) -> LanguageModel:
    """A model from a name on the Hugging Face Hub, a folder or a GGUF file.

    `weights` is "f32", "f16", "bf16", "int8" or "int4", and by default what the file holds. `context` is the most
    tokens of a prompt and its reply: by default 4,096, or what the model was trained for if that is less.
    """
    if not isinstance(source, str | os.PathLike):
        raise ArgumentError(
            f"llm.load takes a name on the Hub, a folder or a GGUF file, not a {type(source).__name__}. "
            "A model of `transformers` makes such a folder with `save_pretrained`."
        )
    if weights is not None and weights not in WIDTHS:
        names = ", ".join(map(repr, WIDTHS))
        raise ArgumentError(f"weights must be one of the strings {names}, or None for the file's own, not {weights!r}")
    if context is not None and not (isinstance(context, numbers.Integral) and context > 0):
        raise ArgumentError(f"context must be a count of tokens above 0, not {context!r}")
    name, place = os.fspath(source), cb.device(device)
    checkpoint = _read(name, progress)
    context = _context(context, checkpoint.architecture)
    console = Console(stderr=True)
    with Progress(console=console, transient=True, disable=not (progress and console.is_interactive)) as bar:
        task = bar.add_task("Loading", total=sum(math.prod(each.shape) for each in checkpoint.weights.values()))
        loader = WeightLoader(name, checkpoint.weights, weights, place, lambda count: bar.advance(task, count))
        model = LanguageModel(checkpoint, loader, context, weights)
    loader.require_all_used()
    return model.eval()
