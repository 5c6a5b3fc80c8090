"""Makes 8 bits more accurate at no cost at inference. Its result is scales and weight edits; it edits no graph."""
