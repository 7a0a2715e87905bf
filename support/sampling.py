"""A test of whether samples follow a distribution."""

import torch


def assert_follows(samples, probabilities):
    """No token is off by five standard deviations, and none of probability 0 was drawn."""
    counts = torch.bincount(samples.flatten().cpu(), minlength=len(probabilities))
    expected = samples.numel() * probabilities.double()
    deviation = (expected * (1 - probabilities)).sqrt()
    assert ((counts - expected).abs() <= 5 * deviation).all(), (counts, expected)
