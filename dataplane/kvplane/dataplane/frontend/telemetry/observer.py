"""What watches a node's traffic: metrics, traces, a gateway's feed. It must not block."""

from collections.abc import Mapping

from kvplane.dataplane.frontend.streams import TokenStream
from kvplane.dataplane.protocol.messages import Ended, Ready, Report


class Observer:
    def note_ready(self, ready: Ready) -> None:
        """The model is loaded."""

    def note_start(self, stream: TokenStream) -> None:
        """The request is about to go to the engine, and `note_end` will follow."""

    def note_report(self, report: Report, in_flight: Mapping[str, TokenStream]) -> None:
        """The generations have not yet had the report's tokens and ends."""

    def note_end(self, end: Ended, stream: TokenStream) -> None:
        """The generation has all its tokens."""
