"""Every error that cubepy raises. Each is a `CubeError` and also the built-in that fits."""


class CubeError(Exception):
    """The base of all cubepy errors."""


class CompileError(CubeError):
    """A kernel is outside the language. The message shows the source and the way out."""


class LaunchError(CubeError, ValueError, TypeError):
    """A launch has a wrong argument, or passes a limit of the device."""


class DeviceError(CubeError, RuntimeError):
    """A device or feature is missing, devices were mixed, or the driver failed."""


class OutOfMemoryError(DeviceError, MemoryError):
    """The device, or its `memory_limit`, has no room for an array."""


class CutLoopError(DeviceError):
    """The driver ended a kernel's loop early. The device is still usable."""


class BoundsError(CubeError, IndexError):
    """An index was out of range."""


class KernelAssertionError(CubeError, AssertionError):
    """An `assert` in a kernel failed."""


class RaceError(CubeError, RuntimeError):
    """The `cpu` device's debug mode found a data race, or a read of unwritten shared memory."""


class ArgumentError(CubeError, ValueError):
    """An argument has a value that the function does not take."""


class ShapeError(ArgumentError):
    """Shapes or axes do not fit together."""


class DTypeError(CubeError, TypeError):
    """A value has a type or dtype that the function does not take."""


class RangeError(CubeError, OverflowError):
    """A number does not fit its dtype."""


class LaunchRangeError(LaunchError, RangeError):
    """A number passed to a kernel does not fit its dtype."""


class ExchangeError(CubeError, BufferError):
    """An array cannot pass through DLPack in the way that was asked."""


class GradientError(CubeError, RuntimeError):
    """A gradient cannot be computed."""


class TraceError(CubeError, RuntimeError):
    """A function under `cb.jit` did something that a plan cannot repeat."""


class VariableSizeError(TraceError):
    """A size that `dynamic_shapes` lets vary was used where only a fixed number will do."""


class NoGradientError(CubeError, KeyError):
    """A tensor had no part in the loss."""

    def __str__(self) -> str:
        return str(self.args[0])  # KeyError would show the sentence's repr


class DivergenceError(CubeError, FloatingPointError):
    """The loss of a training step was NaN or infinite."""


class ConfigError(CubeError, ValueError):
    """A config has a key or a value that its class does not take."""


class RecordError(CubeError, ValueError):
    """Saved weights are unreadable, or do not fit the model."""


class BundleError(CubeError, ValueError):
    """A file is not a bundle, or is truncated, altered or of a newer format."""


class ExportError(CubeError, ValueError):
    """A model does something that a bundle cannot."""


class RecordAccessError(CubeError, OSError):
    """The file system refused to read or write a record."""


class RecordNotFoundError(RecordAccessError, FileNotFoundError):
    """A record, or the folder to hold it, does not exist."""


class ServingError(CubeError, RuntimeError):
    """A `Serving` could not answer a request."""


class OverloadError(ServingError):
    """The queue was full, so the request was not accepted."""


class ClosedError(ServingError):
    """The `Serving` was closed, so the request was not accepted."""


class DeadlineError(ServingError, TimeoutError):
    """A request's `timeout_ms` passed before its answer came."""


class MissingExtraError(CubeError, ImportError):
    """A feature needs a package that is not installed."""


class OnnxError(CubeError, ValueError):
    """An ONNX model is damaged, or breaks the standard's rules."""


class UnsupportedOnnxError(OnnxError, NotImplementedError):
    """An ONNX model needs an op, attribute or type that cubepy lacks."""


class OnnxAccessError(CubeError, OSError):
    """The file system refused to read an ONNX model or its external data."""


class OnnxNotFoundError(OnnxAccessError, FileNotFoundError):
    """An ONNX model or its external data does not exist."""


class TorchError(CubeError, ValueError):
    """A PyTorch model cannot be traced or read, or is used in a way that it was not exported for."""


class UnsupportedTorchError(TorchError, NotImplementedError):
    """A PyTorch model needs an op or a dtype that cubepy lacks."""


class TorchAccessError(CubeError, OSError):
    """The file system refused to read an exported PyTorch program."""


class TorchNotFoundError(TorchAccessError, FileNotFoundError):
    """An exported PyTorch program does not exist."""


class ModelError(CubeError, ValueError):
    """A language model's files are damaged, or do not fit together."""


class UnsupportedModelError(ModelError, NotImplementedError):
    """A language model has an architecture, an option or a weight format that cubepy lacks."""


class ModelAccessError(CubeError, OSError):
    """The file system or the Hub refused to give a language model."""


class ModelNotFoundError(ModelAccessError, FileNotFoundError):
    """A language model, or one of its files, does not exist."""


class TemplateError(CubeError, ValueError):
    """A chat template is missing or broken, or refuses the messages."""


class ContextFullError(CubeError, ValueError):
    """A prompt and its reply need more tokens than the model's context holds."""
