"""From a reply's tokens to its pieces. Stop strings concern its text alone."""

from collections.abc import Collection, Iterable, Sequence

from kvpass.text.stream import Detokenizer, StopBuffer, TextStream
from kvpass.text.syntax.reader import Piece, Reader


class ReplyStream:
    """Without a reader, all is text. `prompt` is for a reply that goes on with the prompt's own text."""

    def __init__(
        self,
        detokenizer: Detokenizer,
        reader: Reader | None,
        stops: Collection[str],
        prompt: Sequence[int] = (),
    ) -> None:
        self._detokenizer = reader.markers.detokenizer if reader else detokenizer
        self._stream, self._reader = TextStream(self._detokenizer, prompt), reader
        self._stops = StopBuffer(stops)

    @property
    def part(self) -> str | None:
        """That it is in."""
        return self._reader.part if self._reader else "text"

    @property
    def stop(self) -> str | None:
        """The stop string that it has reached."""
        stops = self._stops
        return next(filter(stops.held.startswith, stops.stops)) if stops.has_stopped else None

    @property
    def length(self) -> int:
        """Of all that its tokens spell, in characters."""
        return self._stream.length

    @property
    def settled(self) -> int:
        """How many of those it no longer holds back."""
        unread = self._reader.markers.spelt(self._reader.held) if self._reader else ""
        return self.length - len(unread) - len(self._stops.held)

    def add(self, token: int) -> list[Piece]:
        if (special := self._detokenizer.skipped.get(token)) and special in self._stops.stops:
            return self._up_to_a_stop([*self._finish(is_whole=True), Piece("text", special)])
        return self._up_to_a_stop(
            self._read(
                self._reader.markers.add(self._stream, token) if self._reader else self._stream.add(token)
            )
        )

    def finish(self, is_whole: bool) -> list[Piece]:
        return self._up_to_a_stop([*self._finish(is_whole), Piece("call", "")])

    def _finish(self, is_whole: bool) -> list[Piece]:
        return self._read(self._stream.flush()) + (self._reader.finish(is_whole) if self._reader else [])

    def _read(self, text: str) -> list[Piece]:
        return self._reader.add(text) if self._reader else [Piece("text", text)]

    def _up_to_a_stop(self, pieces: Iterable[Piece]) -> list[Piece]:
        """A piece of another kind ends the text."""
        shown = []
        for piece in pieces:
            if piece.kind == "text":
                shown.append(Piece("text", self._stops.add(piece.text)))
            elif not self._stops.has_stopped:
                shown += [Piece("text", self._stops.flush()), piece]
        return [piece for piece in shown if piece.text]
