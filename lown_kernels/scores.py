"""The scores that `predict` can give a row. Each is higher for a surer row."""

# The C++ and Triton kernels take a score as its index here.
SCORES = ("probability", "margin", "log_margin", "entropy")
# Where logits are divided by a temperature, it is first clamped to this range, so that its inverse
# stays inside float32.
TEMPERATURE_RANGE = (1e-30, 1e30)
