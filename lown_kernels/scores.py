"""The scores that `predict` can give a row. Each is higher for a surer row."""

# The C++ and Triton kernels take a score as its index here.
SCORES = ("probability", "margin", "log_margin", "entropy")
