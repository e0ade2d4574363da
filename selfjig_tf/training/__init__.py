"""Base training and fine-tuning, on one device or many."""
