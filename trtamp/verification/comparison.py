"""What `compare` found: up to three verdicts side by side."""

from __future__ import annotations

from trtamp.artifacts.document import Record
from trtamp.artifacts.verification import Verification


class Comparison(Record):
    """A field is None where the candidate has no such form, or no GPU could run it."""

    passed: bool
    blame: str | None
    """"rounding" or "TensorRT", where the verdicts show which is at fault."""
    simulated: Verification | None = None
    engine: Verification | None = None
    saved: Verification | None = None
    sample_names: dict[int, str]
    """For the positions of the worst samples."""
    notes: tuple[str, ...] = ()

    @property
    def verdicts(self) -> list[Verification]:
        return [each for each in (self.simulated, self.engine, self.saved) if each]
