"""SGLang's guess of how much of their longest answers the running requests will still write."""

from collections.abc import Collection, Sequence

from dryfit._serving.scheduling.lane import Lane
from dryfit._serving.scheduling.request import Request

# From SGLang 0.5.9's `srt/environ.py`, where the share is the "new token ratio".
_FIRST_SHARE = 0.7
_LEAST_SHARE = 0.14 * _FIRST_SHARE
_DECAY_STEPS = 600
_STEPS_AFTER_RETRACTION = 20
_COUNTED_TOKENS = 4096  # of one answer


class LikelyAnswers:
    """The share falls while all goes well, and rises when a request had to be retracted."""

    def __init__(self) -> None:
        self._share = _FIRST_SHARE
        self._longest_answer_tokens = 0

    def reset(self) -> None:
        self._share = _FIRST_SHARE

    def decay(self, steps: int) -> None:
        self._share = max(self._share - steps * (_FIRST_SHARE - _LEAST_SHARE) / _DECAY_STEPS, _LEAST_SHARE)

    def raise_after_retraction(self, running: Collection[Request], lanes: Sequence[Lane]) -> None:
        decoding = [request for request in running if request.lane is not None]
        answer_tokens = sum(request.answer_tokens for request in decoding)
        written_tokens = answer_tokens - sum(lane.remaining_tokens for lane in lanes)
        self._share = min((written_tokens + _STEPS_AFTER_RETRACTION * len(decoding)) / (answer_tokens + 1), 1)

    def tokens_to_keep(
        self, request: Request, running: Collection[Request], lanes: Sequence[Lane], prefilled: Sequence[Request]
    ) -> int:
        """Return the room to keep beside a new prompt: whole answers for its own step, and a share for the others."""
        self._longest_answer_tokens = max(self._longest_answer_tokens, request.answer_tokens)
        if self._longest_answer_tokens <= _COUNTED_TOKENS:
            decoding_tokens = sum(lane.remaining_tokens for lane in lanes)
        else:
            decoding_tokens = sum(
                _counted(other, lanes[other.lane].step - other.joined_at_step)
                for other in running
                if other.lane is not None
            )
        return int(self._share * decoding_tokens) + sum(map(_counted, prefilled)) + _counted(request)


def _counted(request: Request, decoded_tokens: int = 0) -> int:
    return min(request.answer_tokens - request.generated_tokens - decoded_tokens, _COUNTED_TOKENS)
