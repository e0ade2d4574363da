"""Estimators on feature arrays. Nothing here imports TensorFlow."""
