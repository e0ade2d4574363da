"""Labeled and unlabeled images as users store them."""
