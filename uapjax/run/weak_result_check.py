"""Warn when a crafted perturbation is hardly stronger than random noise."""

import logging

import numpy as np

from uapjax.run.evaluation import compute_fooling_rates, sample_random_control
from uapjax.run.jobs import Job
from uapjax.store.perturbation import Perturbation

log = logging.getLogger("uapjax")
_SAMPLE_SIZE = 256
_MIN_LEAD = 0.05  # in fooling rate, over random noise
_SUCCESS_RATE = 0.5  # a run that ends above this needs no check


def warn_if_near_random(job: Job, perturbation: Perturbation) -> None:
    """Compare an untargeted `perturbation` with random noise, on a sample of the fit images."""
    is_comparable = job.algorithm.uses_images and job.classifier.has_classes
    has_zero_radius = not np.any(perturbation.ball.pixel_scale(job.classifier.input_shape))
    if not is_comparable or perturbation.target is not None or has_zero_radius:
        return
    rates = perturbation.history.get("fooling_rate", ())
    if len(rates) and np.mean(rates[-len(rates) // 10 :]) > _SUCCESS_RATE:
        return
    sample = job.reader.select(np.random.default_rng(0).permutation(len(job.reader))[:_SAMPLE_SIZE])
    rate, random_rate = compute_fooling_rates(
        job.classifier, sample, [perturbation, sample_random_control(perturbation)]
    )
    if rate <= min(random_rate + _MIN_LEAD, _SUCCESS_RATE):
        log.warning(
            "the perturbation fools %.1f%% of %d fit images, and random noise %.1f%%; the model's "
            "gradient may be masked, which `uapjax audit` (audit_model) tests",
            *(100 * rate, len(sample), 100 * random_rate),
        )
