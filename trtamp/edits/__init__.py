"""Changes to a model's values or interface, made only when the user asks. Each edits the model that it is given."""

from trtamp.edits.cutting import cut_at

__all__ = ["cut_at"]
