"""Start-up and error reporting for commands and experiment scripts."""

import contextlib
import logging
import os
import sys
from collections.abc import Iterator

from uapjax.errors import InputError, Interrupted
from uapjax.research.settings import Cluster


@contextlib.contextmanager
def handle_cli_errors() -> Iterator[None]:
    """Log to standard error, and report invalid input in one line with exit status 2."""
    log = logging.getLogger("uapjax")
    handler = logging.StreamHandler()
    previous_level = log.level
    was_propagating = log.propagate
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    log.propagate = False
    try:
        yield
    except (InputError, OSError) as error:
        print("error:", *str(error).split(), file=sys.stderr)
        raise SystemExit(2) from None
    except Interrupted as interruption:
        print(interruption.message, file=sys.stderr)
        raise
    except KeyboardInterrupt:
        raise SystemExit(130) from None
    finally:
        log.removeHandler(handler)
        log.setLevel(previous_level)
        log.propagate = was_propagating


@contextlib.contextmanager
def initialize_runtime(cluster: Cluster = Cluster()) -> Iterator[None]:
    """Connect to the hosts of `cluster`, if any, and enable the persistent compilation cache."""
    # By default JAX takes 75% of a GPU's memory at once, which leaves none for a second process.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    from uapjax.backend import hosts
    from uapjax.run import progress
    from uapjax.store.compile_cache import enable_compile_cache

    if cluster != Cluster():
        hosts.connect_hosts(cluster.coordinator, cluster.num_processes, cluster.process_id)
    if not hosts.is_primary():  # a TPU pod has several hosts even without the cluster flags
        logging.getLogger("uapjax").setLevel(logging.ERROR)
    progress.reset_line_timer()
    with enable_compile_cache(), hosts.propagate_errors():
        yield
