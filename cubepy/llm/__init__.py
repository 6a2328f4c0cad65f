"""Language models of the Llama, Mistral, Qwen2 and Qwen3 families, written on cubepy's public API."""

import typing as _typing

from cubepy.exports import reexported_names as _reexported_names
from cubepy.extras import require_extra as _require_extra

_require_extra("llm", "cubepy.llm", "jinja2", "tokenizers")

from cubepy.errors import ContextFullError as ContextFullError
from cubepy.errors import ModelAccessError as ModelAccessError
from cubepy.errors import ModelError as ModelError
from cubepy.errors import ModelNotFoundError as ModelNotFoundError
from cubepy.errors import TemplateError as TemplateError
from cubepy.errors import UnsupportedModelError as UnsupportedModelError
from cubepy.llm.bundled import BundledModel as BundledModel
from cubepy.llm.bundled import load_bundle as load_bundle
from cubepy.llm.loading import load as load
from cubepy.llm.model import LanguageModel as LanguageModel
from cubepy.llm.tokenizer import Tokenizer as Tokenizer

if not _typing.TYPE_CHECKING:
    __all__ = _reexported_names(globals())
