"""Backbones: their weights, forward passes and published presets. One file per family."""
