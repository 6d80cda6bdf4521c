class Error(Exception):
    """Every error of kvferry. Raised as such when the GPU, UCX or the system fails."""


class InvalidArgument(Error, ValueError):
    """The call is wrong in itself."""


class Mismatch(InvalidArgument):
    """The two sides disagree, or the sources do not cover the destination."""


class Timeout(Error, TimeoutError):
    """There was no progress for too long, or a wait or an offer expired."""


class PeerLost(Error):
    """The peer cannot be reached, went away, or broke the protocol."""


class Cancelled(Error):
    """One of the two sides gave the transfer up."""
