"""`uapjax selftest`, on the CPU."""

import numpy as np

from uapjax.research import device_check


def test_selftest_with_one_wrong_workload_reports_only_that_workload(cli, monkeypatch):
    cpu_measurements = device_check.measure_workloads_on_cpu(None, None)
    measurements = device_check.measure_workloads(None, None)
    wrong_deepfool = measurements["DeepFool"]._replace(values=1.2 * measurements["DeepFool"].values)
    monkeypatch.setattr(
        device_check, "measure_workloads", lambda *_: measurements | {"DeepFool": wrong_deepfool}
    )
    monkeypatch.setattr(device_check, "measure_workloads_on_cpu", lambda *_: cpu_measurements)

    status, stdout, _ = cli("selftest")

    assert status == 1
    assert stdout.endswith("These differ from the CPU's results: DeepFool\n")
    for measurement in measurements.values():
        assert np.any(measurement.values)
        assert measurement.images_per_second > 0


def test_compare_measurements_with_nan_reports_disagreement():
    measurements = {"logits": device_check.DeviceMeasurement(np.array([np.nan]), 0.1, 1)}
    (row,) = device_check.compare_measurements(measurements, measurements)
    assert row["agrees"] == "NO"
