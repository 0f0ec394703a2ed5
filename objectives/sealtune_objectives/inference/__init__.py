"""Model loading and prediction.

This package is copied into every logged model, so its imports of itself are relative. It needs only NumPy, pandas,
safetensors and the libraries of the model's members.
"""
