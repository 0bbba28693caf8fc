from dataclasses import dataclass


@dataclass(frozen=True)
class Context:
    """Which pass of a step this is. The unit of arithmetic is one microbatch of one rank."""

    rank: int
    microbatch: int
    attempt: int = 0
