"""The headline's lines on samples of uneven length."""

from dryfit._report import units
from dryfit._results.base import Result

_WORTH_SAYING = 0.005
_WORTH_PACKING = 0.05


def lengths_lines(result: Result) -> list[tuple[str, str]]:
    if (lengths := result.lengths) is None:
        return []
    longest = f", longest {lengths.longest_tokens:,}" if lengths.samples_measured else ""
    packed = f", {units.digits(lengths.samples_per_row, 2)} to a row" if lengths.samples_per_row != 1 else ""
    sizes = f"mean {lengths.mean_tokens:,.0f}{longest}{packed}; memory is for rows of {lengths.longest_row_tokens:,}"
    losses = [f"padding is {lengths.padding_share:.0%} of the work"] if lengths.padding_share >= _WORTH_SAYING else []
    if lengths.truncated_share:
        cut, overlong = units.share(lengths.truncated_share), units.share(lengths.overlong_share)
        losses.append(f"{cut} of the tokens are cut, from {overlong} of the samples")
    if (lengths.packing_saves_share or 0) >= _WORTH_PACKING:
        losses.append(f"--packing would save {lengths.packing_saves_share:.0%} of the time")
    return [("Lengths", sizes), *([("", "; ".join(losses))] if losses else [])]
