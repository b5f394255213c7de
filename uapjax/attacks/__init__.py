"""Universal attacks: frozen pytrees with a pure `init` and `step`."""
