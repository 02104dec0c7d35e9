"""The immutable model and its inference API. This package does not train or import torch."""
