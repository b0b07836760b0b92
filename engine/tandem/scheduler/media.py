"""What pictures and videos add to a request: the check on arrival, and where its chunks may end."""

from collections.abc import Sequence

from tandem.protocol.media import Media, Sight
from tandem.scheduler.task import InvalidRequest

PIXELS_PER_TOKEN = 1024  # that a step may encode, for each token that it may compute


def check_media(media: Sequence[Media], prompt_len: int, sight: Sight | None) -> None:
    """Whatever passes here is safe to give to the encoder."""
    if sight is None:
        raise InvalidRequest("this model takes no pictures or videos")
    after = 0
    for piece in media:
        try:
            tokens = sight.tokens(piece.pixels)
        except ValueError as error:
            raise InvalidRequest(str(error)) from None
        if not after <= piece.start == piece.end - tokens <= prompt_len - tokens:
            raise InvalidRequest(
                f"pixels of {tokens} tokens cannot stand from {piece.start} to {piece.end} of the prompt"
            )
        after = piece.end


def chunk_end(media: Sequence[Media], start: int, end: int, room: int, whole: bool) -> tuple[int, int]:
    """Where a chunk that has the tokens to reach `end` does end, and the pixels that it brings to encode.

    It stops before a piece that is over the step's `room` for pixels, unless it begins there: no chunk is
    empty. With `whole`, it runs on to the end of its last piece, for which the runner keeps tokens to spare.
    It may begin inside a piece even then, since the pages before it were computed with all of that piece.
    """
    pixels = 0
    for piece in media:
        if start <= piece.start < end:
            size = len(piece.pixels.data) // 3
            if pixels + size > room and piece.start > start:
                return piece.start, pixels
            pixels += size
        if whole and piece.start < end < piece.end:
            end = piece.end
    return end, pixels
