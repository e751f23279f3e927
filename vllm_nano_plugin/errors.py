"""Errors that a user can act on. A message says where the fault is, what it is and what to do."""


class NanoError(ValueError):
    """Base of every error that this package raises on purpose."""


class CheckpointError(NanoError):
    """A model folder is damaged, inconsistent or of an unsupported kind."""


class OptionError(NanoError):
    """An option is unknown, or cannot be honoured for this model or device."""


class TextError(NanoError):
    """A calibration, evaluation or prompt file cannot be read."""


class OutputError(NanoError):
    """The output cannot be written. Whatever was there before is untouched."""


class ServerError(NanoError):
    """A server that is being judged cannot be reached, or does not answer as it should."""
