"""`uapjax demo`."""

import dataclasses

import uapjax

_FIGURE_NAME = "demo.png"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Demo:
    """Train LeNet on the bundled digits, run two attacks on it, and plot the result. Offline."""

    out: str = "uapjax-demo"
    """The directory for the two perturbations and the figure."""

    def run(self) -> None:
        from uapjax.research.reports import gallery, plots
        from uapjax.store import outputs
        from uapjax.store.storage import Directory

        directory = Directory(self.out)
        needs_figure = not {_FIGURE_NAME, "noise"} <= set(directory.list_names())
        if needs_figure:  # fail before crafting if another file has the figure's name
            outputs.check_overwrite(directory, {_FIGURE_NAME: b""})
        lenet = uapjax.load_model("builtin:lenet")
        fit_images = uapjax.Reader(uapjax.load_data("builtin:digits", "train"), lenet)
        held_out_images = uapjax.Reader(uapjax.load_data("builtin:digits", "test"), lenet)
        ball = uapjax.Ball("linf", 0.3)
        perturbations = {}
        for name, images, attack in (
            ("deepfool", fit_images.subset(500), uapjax.UniversalDeepFool(ball, max_passes=4)),
            ("noise", fit_images, uapjax.ProjectedNoise(ball)),
        ):
            perturbations[name] = uapjax.craft(
                lenet, images, attack, out=directory / name, progress=True
            )
            print(f"\n{type(attack).__name__}, linf 0.3, LeNet, held-out digits")
            print(uapjax.evaluate(lenet, held_out_images, perturbations[name]), flush=True)
        if needs_figure:
            figure = gallery.plot_examples(lenet, held_out_images, perturbations)
            outputs.write_outputs(directory, {_FIGURE_NAME: plots.render_figure(figure, "png")})
        print(f"\nfigure: {directory}/{_FIGURE_NAME}")
