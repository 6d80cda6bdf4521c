"""kvferry's exceptions. The bindings look these classes up by name."""


class Error(Exception):
    """The base of kvferry's errors. Raised directly when the GPU, UCX or the system fails."""


class InvalidArgument(Error, ValueError):
    """An argument is invalid, or the call is not allowed in the current state."""


class Mismatch(InvalidArgument):
    """The two sides disagree, or the sources do not cover the destination."""


class Timeout(Error, TimeoutError):
    """There was no progress for too long, or a wait or an offer expired."""


class PeerLost(Error):
    """The peer cannot be reached, went away, or broke the protocol."""


class Cancelled(Error):
    """One of the two sides cancelled the transfer."""
