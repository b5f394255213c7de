"""`uapjax selftest`."""

import dataclasses


@dataclasses.dataclass(frozen=True, kw_only=True)
class SelfTest:
    """On a new GPU or TPU: compare the results with the CPU's, and print the speeds. Offline."""

    model: str | None = None
    """By default a small residual network with random weights."""
    data: str | None = None
    """Images for that model; by default synthetic ones."""

    def run(self) -> None:
        import jax

        from uapjax.research import device_check
        from uapjax.research.reports.tables import Table

        if jax.default_backend() == "cpu":
            print("JAX finds no GPU or TPU, so the CPU is compared with itself.", flush=True)
        rows = device_check.compare_measurements(
            device_check.measure_workloads(self.model, self.data),
            device_check.measure_workloads_on_cpu(self.model, self.data),
        )
        devices = f"{jax.device_count()} x {jax.devices()[0].device_kind}"
        print(f"{devices}, jax {jax.__version__}\n{Table(rows)}")
        mismatches = [row["workload"] for row in rows if row["agrees"] != "yes"]
        if mismatches:
            print(f"These differ from the CPU's results: {'; '.join(mismatches)}")
            raise SystemExit(1)
