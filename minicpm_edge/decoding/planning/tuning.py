"""The levers behind `schedule="auto"`. Benchmarks switch them off one at a time; users cannot."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Tuning:
    calibrate: bool = True
    pause: bool = True
    copies: bool = True
    grafts: bool = True  # a copy joins the draft's tree
    unread: bool = True  # a chain that is nearly always right is verified before it is read
    branches: int = 4  # alternatives for one token; 1 makes the tree a chain
    candidates: int = 256  # tokens a row that the Markov head sees
    sharpness: float = 1.6  # the draft's logits are scaled by this before the noise
    window: int | None = 4096  # context rows that the draft attends to
