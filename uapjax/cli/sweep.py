"""`uapjax sweep`."""

import dataclasses

import tyro

from uapjax.errors import InputError
from uapjax.research.settings import Cluster


@dataclasses.dataclass(frozen=True, kw_only=True)
class Sweep:
    """Craft and evaluate every cell of a TOML file. The same command again resumes the sweep."""

    file: tyro.conf.Positional[str]
    """The sweep's TOML file."""
    out: str | None = None
    """The directory or bucket path for the cells."""
    dry_run: bool = False
    """List the cells, and run nothing."""
    shard: str = "0/1"
    """I/N: run the I-th of N shards of the cells. I may count from 0 or from 1."""
    tensorboard: str | None = None
    """A directory for TensorBoard curves; it needs the tensorboard extra."""
    checkpoint_seconds: float = 60
    """The interval between a cell's checkpoints."""
    cluster: Cluster = Cluster()

    def run(self) -> None:
        from uapjax.backend.hosts import print_on_primary
        from uapjax.research.sweeps.cells import select_shard
        from uapjax.research.sweeps.grid import read_sweep
        from uapjax.research.sweeps.runner import run_cells

        cells = select_shard(read_sweep(self.file), self.shard)
        if self.dry_run:
            print_on_primary("\n".join([*map(str, cells), f"{len(cells)} cells"]))
            return
        if self.out is None:
            raise InputError("a sweep needs --out DIR")
        results = run_cells(
            cells,
            self.out,
            progress=True,
            checkpoint_seconds=self.checkpoint_seconds,
            tensorboard=self.tensorboard,
        )
        failure_count = sum(result.error is not None for result in results)
        print_on_primary(
            f"{self.out}: {len(cells) - failure_count} of {len(cells)} cells done, "
            f"{failure_count} failed"
        )
        if failure_count:
            raise SystemExit(1)
