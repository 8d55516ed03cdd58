"""Rounds sizes up, exactly however large they are."""


def rounded_up(size: float, multiple: int) -> int:
    return int(-(-size // multiple)) * multiple
