"""The interface between the mean-field loop and the terms."""

from abc import ABC, abstractmethod
from typing import Any

from crispseg.backends.base import Array, Message, SplatTarget


class Factor(ABC):
    """A term instantiated for one image: its operators, and the computation of its messages."""

    splat_target: SplatTarget | None = None
    """What the marginals are splatted onto for this factor. With None, it receives the marginals themselves."""

    @abstractmethod
    def compute_message(self, marginals: Array, state: Any, /) -> tuple[Message, Any]:
        """Return the message for the (splatted) `marginals`, and the next state. The first `state` is None.

        `marginals` is read-only, and the next step may overwrite it, so the state must not refer to it.
        """

    def get_report(self, state: Any) -> dict[str, Any]:
        """Return the values that the result exposes, given the last `state` (None if no iteration ran)."""
        return {}
