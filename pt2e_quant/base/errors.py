"""The errors that the package raises."""


class QuantizationError(ValueError):
    """A model, a config or an argument cannot be used. The message names the cause and the remedy."""


class KernelBuildError(QuantizationError, RuntimeError):
    """The kernels could not be compiled on this machine."""


class ExportError(QuantizationError, RuntimeError):
    """torch.export cannot trace a model. Its own errors are RuntimeErrors, and callers may catch those."""


class PartError(QuantizationError):
    """No graph can stand in for a submodule. The message says why, as a clause."""


class StateError(QuantizationError, RuntimeError):
    """A state_dict does not fit a model. torch raises a RuntimeError for that."""


class NothingAnnotatedError(QuantizationError):
    """A quantizer found nothing to quantize."""


class UnsupportedWriteError(QuantizationError, NotImplementedError):
    """An op would change the values of a QTensor."""
