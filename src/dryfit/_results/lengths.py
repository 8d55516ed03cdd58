"""What a result says of samples of uneven length."""

from pydantic import BaseModel, ConfigDict


class Lengths(BaseModel):
    """The lengths of the samples in tokens, and what batching makes of them. A pair counts as its longer side.

    The longest batch decides memory. Time is the mean over all batches, and rates count samples and their own tokens,
    not rows and padding.
    """

    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)

    samples: int | None  # in the data set, where that is known
    samples_measured: int  # 0 where the lengths follow from --mean-seq
    mean_tokens: float  # these three are before truncation
    median_tokens: int
    longest_tokens: int
    longest_row_tokens: int  # of the batch that decides memory
    samples_per_row: float
    padding_share: float  # of the positions that are computed
    truncated_share: float  # of the data's tokens, which are cut off or dropped
    overlong_share: float  # of the samples
    packing_saves_share: float | None = None  # of the time for a sample; only where time is predicted without packing
