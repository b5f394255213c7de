"""`uapjax craft`."""

import dataclasses

from uapjax.cli.inputs import Inputs
from uapjax.research.flags import parse_attack_flags
from uapjax.research.settings import AttackSettings

_FIGURE_NAME = "perturbation.png"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Craft(Inputs):
    """Fit a universal perturbation. The same command again resumes the run."""

    out: str
    """The directory or bucket path for perturbation.npz and perturbation.png."""
    settings: AttackSettings
    tensorboard: str | None = None
    """A directory for TensorBoard curves; it needs the tensorboard extra."""
    checkpoint_seconds: float = 60
    """The interval between checkpoints."""

    def run(self) -> None:
        from uapjax.backend.hosts import print_on_primary
        from uapjax.research.attack_factory import AttackFactory
        from uapjax.research.reports import gallery, plots
        from uapjax.run.crafting import craft
        from uapjax.store import outputs
        from uapjax.store.perturbation import FILE_NAME
        from uapjax.store.storage import Directory

        factory = AttackFactory(self.settings.attack)
        attack = factory.build(
            self.settings.make_threat(), parse_attack_flags(factory, self.settings.argv)
        )
        classifier, reader = (
            self.load_inputs(held_out=False) if attack.uses_images else (self.load_model(), None)
        )
        directory = Directory(self.out)
        needs_figure = not {_FIGURE_NAME, FILE_NAME} <= set(directory.list_names())
        if needs_figure:  # fail before crafting if another file has the figure's name
            outputs.check_overwrite(directory, {_FIGURE_NAME: b""})
        perturbation = craft(
            classifier,
            reader,
            attack,
            self.seed,
            out=directory,
            notes={"model": self.model, "data": self.data if reader else None},
            tensorboard=self.tensorboard,
            progress=True,
            checkpoint_seconds=self.checkpoint_seconds,
            check=self.check,
        )
        if needs_figure:
            panels = {self.settings.attack: perturbation}
            figure = (
                gallery.plot_examples(classifier, reader, panels)
                if reader
                else gallery.plot_patterns(panels)
            )
            outputs.write_outputs(
                directory, {_FIGURE_NAME: plots.render_figure(figure, "png", dpi=100)}
            )
        if perturbation.pass_rates:
            rates = ", ".join(f"{rate:.1%}" for rate in perturbation.pass_rates)
            status = "met" if perturbation.goal_met else "missed"
            print_on_primary(f"goal {status}; fit images fooled after each epoch: {rates}")
        if classifier.assumed_normalization:
            print_on_primary(f"assumed normalisation: {classifier.assumed_normalization}")
        meta = perturbation.meta
        gradient_count = "unknown" if meta["gradients"] is None else f"{meta['gradients']:,}"
        print_on_primary(
            f"{directory}/{FILE_NAME}: {meta['num_images']:,} images, "
            f"{gradient_count} gradients; {perturbation.size}"
        )
