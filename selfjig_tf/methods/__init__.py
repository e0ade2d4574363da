"""Stage 3: one class per method, from a few-shot task to a linear head."""
