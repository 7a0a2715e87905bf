"""Is LOWN safe on my data? Settings side by side, the paper's measurements, and lmms-eval."""

from lown.evaluation.comparison import Comparison, Row, compare
from lown.evaluation.measurements import (
    CertificateReliability,
    ImageDependence,
    certificate_reliability,
    image_dependence,
)
from lown.evaluation.samples import Sample, demo_samples, read_samples
from lown.evaluation.tuning import Tuning, tune

__all__ = [
    "CertificateReliability",
    "Comparison",
    "ImageDependence",
    "Row",
    "Sample",
    "Tuning",
    "certificate_reliability",
    "compare",
    "demo_samples",
    "image_dependence",
    "read_samples",
    "tune",
]
