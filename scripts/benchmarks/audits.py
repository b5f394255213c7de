"""The audit behind defences that only mask gradients, against the plain model's perturbation."""

from functools import partial

from benchmarks.defences import DEFENCES
from benchmarks.harness import MNIST_BALL, RGB_BALL, BenchmarkRun, measure_time

import uapjax


def measure_audits(run: BenchmarkRun) -> None:
    for model_name in run.get_model_names("lenet", "resnet20"):
        model = run.load_model(model_name)
        ball = MNIST_BALL if model_name == "lenet" else RGB_BALL
        fit_reader = run.load_reader(model_name)
        test_reader = run.load_reader(model_name, held_out=True)
        reference = uapjax.craft(model, fit_reader, uapjax.ProjectedNoise(ball, gradients=20_000))
        for defence_name, defend in DEFENCES.items():
            defended = defend(model)
            audit = partial(uapjax.audit_model, defended, fit_reader, test_reader, ball)
            seconds, result = measure_time(audit)
            run.record_row(
                model=model_name,
                defence=defence_name,
                audit=result.fooling_rate,
                plain_perturbation=uapjax.evaluate(defended, test_reader, reference).fooling_rate,
                attack=result.attack,
                warnings=len(result.warnings),
                seconds=seconds,
            )
