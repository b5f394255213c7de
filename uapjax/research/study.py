"""What the experiment scripts share: flags, models, images, cached runs and result files."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax

from uapjax import __version__
from uapjax.attacks.base import Attack
from uapjax.backend import hosts
from uapjax.core.classifier import Classifier
from uapjax.data.reader import Reader
from uapjax.errors import InputError, check_choice
from uapjax.models.names import get_short_label
from uapjax.research.attack_factory import AttackFactory
from uapjax.research.flags import parse_attack_flags, parse_flags, parse_known_flags
from uapjax.research.presets import ExperimentConfig, get_presets
from uapjax.research.program import handle_cli_errors, initialize_runtime
from uapjax.research.reports import plots
from uapjax.research.reports.tables import Table
from uapjax.research.scores import evaluate_cached
from uapjax.research.settings import AttackSettings
from uapjax.research.workspace import Workspace
from uapjax.run.crafting import craft_jobs, make_attack_job
from uapjax.run.results import Evaluation
from uapjax.store import outputs, storage
from uapjax.store.checkpoints import find_run_directory
from uapjax.store.perturbation import FILE_NAME, Perturbation

# A model's name; or a classifier with the same input as the first model; or None for the first.
Model = str | Classifier | None

_MAX_PRINTED_ROW_COUNT = 40
# Cached, so that a user's file is executed once.
_get_attack_factory = functools.cache(AttackFactory)


class Study[Config: ExperimentConfig]:
    """The models, images and output directory of one experiment script.

    `craft` and `evaluate` cache their results in the output directory, so that a script resumes
    after an interruption and reuses the work of the other scripts.

    Args:
        config: The script's flags.
        name: The stem of the result files.
        all_models: Use all of `config.models`, and not only the first.

    Raises:
        InputError: If `config` is invalid. The message lists every missing model and data set.
    """

    def __init__(self, config: Config, name: str, all_models: bool = False) -> None:
        if not config.models or not config.seeds:
            raise InputError(
                "an experiment needs at least one model and one seed, "
                f"got models={config.models}, seeds={config.seeds}"
            )
        if config.settings.patch:
            raise InputError(
                f"--patch {config.settings.patch} is not supported: the experiments vary a radius; "
                "for patches, use a sweep"
            )
        self.config = config
        self.name = name
        self.models = config.models if all_models else config.models[:1]
        self.output_directory = storage.Directory(config.out)
        self._workspace = Workspace()
        self._held_out_data = config.held_out or config.data
        self._held_out_options: dict[str, Any] = {} if config.held_out else {"split": "test"}
        self._run_summaries: dict[str, dict[str, Any]] = {}
        self._check_inputs()

    def _check_inputs(self) -> None:
        """Build the attack and load every input, so that invalid input fails before any run."""
        self.build_attack()
        loaders: list[Callable[[], Any]] = [
            lambda: self._workspace.get_source(self.config.data, held_out=False),
            lambda: self._workspace.get_source(
                self._held_out_data, held_out=True, **self._held_out_options
            ),
            *(functools.partial(self.get_classifier, model) for model in self.models),
        ]
        error_messages = []
        for load in loaders:
            try:
                load()
            except InputError as error:
                error_messages.append(str(error))
        if error_messages:
            hint = "pass --data, --held-out and --models, or set UAPJAX_DATA and UAPJAX_WEIGHTS"
            raise InputError("; ".join([*dict.fromkeys(error_messages), hint]))
        for model in self.models:
            self.get_fit_images(model)
            self.get_held_out_images(model)

    def _get_name(self, model: Model) -> str:
        return model if isinstance(model, str) else self.models[0]

    def get_label(self, model: Model = None) -> str:
        """Return the model's name without its directory and training data, if that is unique."""
        label = get_short_label(self._get_name(model))
        is_unique = [get_short_label(name) for name in self.models].count(label) <= 1
        return label if is_unique else self._get_name(model)

    def get_classifier(self, model: Model = None) -> Classifier:
        if isinstance(model, Classifier):
            return model
        return self._workspace.get_model(self._get_name(model))

    def get_all_fit_images(self, model: Model = None) -> Reader:
        """Return all images of --data, with the model's preprocessing."""
        return self._workspace.get_reader(self._get_name(model), self.config.data)

    def get_fit_images(self, model: Model = None, seed: int = 0) -> Reader:
        """Return the subset of --num-images images that `seed` selects."""
        return self.get_all_fit_images(model).subset(self.config.num_images, seed)

    def get_held_out_images(self, model: Model = None) -> Reader:
        """Return the subset of --held-out-images images, with the model's preprocessing."""
        reader = self._workspace.get_reader(
            self._get_name(model), self._held_out_data, True, **self._held_out_options
        )
        return reader.subset(self.config.held_out_images)

    def build_attack(self, attack: str | None = None, **overrides: Any) -> Attack:
        """Build the attack that the flags describe, or the one named `attack`.

        `overrides` replace `norm`, `eps`, or any setting of the attack.
        """
        settings = self.config.settings
        factory = _get_attack_factory(attack or settings.attack)
        ball_overrides = {key: overrides.pop(key) for key in ("norm", "eps") if key in overrides}
        threat = dataclasses.replace(settings, **ball_overrides).make_threat()
        return factory.build(threat, _inherit_overrides(settings, factory) | overrides)

    @property
    def is_screened(self) -> bool:
        """The `screen` setting for a script's own DeepFool searches: the attack's, or else True."""
        return getattr(self.build_attack(), "screen", True)

    def get_epoch_overrides(self, max_epochs: int | None) -> dict[str, int]:
        """Return the overrides that limit the attack to `max_epochs`, if it has `max_passes`."""
        current_limit = getattr(self.build_attack(), "max_passes", None)
        if max_epochs and current_limit and max_epochs < current_limit:
            return {"max_passes": max_epochs}
        return {}

    def get_l2_overrides(self) -> dict[str, Any]:
        """Return the overrides for a run in the L2 ball: --l2-eps and --l2-passes."""
        epoch_overrides = self.get_epoch_overrides(self.config.l2_passes)
        return {"norm": "l2", "eps": self.config.l2_eps, **epoch_overrides}

    def craft(
        self, model: Model = None, seed: int = 0, images: Reader | None = None, **overrides: Any
    ) -> Perturbation:
        """Craft a perturbation with `build_attack(**overrides)`, or load it from the cache.

        `images` defaults to `get_fit_images(model, seed)`.
        """
        images = self.get_fit_images(model, seed) if images is None else images
        job = make_attack_job(
            self.get_classifier(model), images, self.build_attack(**overrides), seed
        )
        run_directory = find_run_directory(self.output_directory / "runs", job.identity, FILE_NAME)
        job.set_output_directory(run_directory, FILE_NAME)
        (perturbation,) = craft_jobs([job], check=False, progress=True, wait=True)
        self._run_summaries[perturbation.meta["run_id"]] = {
            "attack": perturbation.meta["attack"]["name"],
            "gradients": perturbation.meta["gradients"],
            "linf": perturbation.linf,
            "l2": perturbation.l2,
        }
        return perturbation

    def evaluate(
        self, perturbation: Any, model: Model = None, images: Reader | None = None, **options: Any
    ) -> Evaluation:
        """Evaluate a perturbation, resized to the model's input, or load the result from the cache.

        `images` defaults to the held-out images. `options` are `clip` and `through`, as for
        `uapjax.evaluate`.
        """
        if images is None:
            images = self.get_held_out_images(model)
        else:  # these may be the fit images, so drop the metadata that warns of an overlap
            perturbation = dataclasses.replace(Perturbation.of(perturbation), meta={})
        directory = self.output_directory / "scores"
        return evaluate_cached(
            directory, self.get_classifier(model), images, perturbation, **options
        )

    def compute_rates(
        self, classifier: Classifier, data: Any, perturbations: Sequence[Any], progress: bool = True
    ) -> list[float]:
        """Return cached fooling rates. Pass this as `compute_rates` to `uapjax.analysis`."""
        images = Reader.of(data, classifier)
        return [
            evaluate_cached(
                self.output_directory / "scores", classifier, images, delta, progress=progress
            ).fooling_rate
            for delta in perturbations
        ]

    def _describe_setup(self) -> dict[str, Any]:
        settings = self.config.settings
        return {
            "models": [self.get_label(model) for model in self.models],
            "assumed_normalizations": [
                self.get_classifier(model).assumed_normalization for model in self.models
            ],
            "fit_images": len(self.get_fit_images()),
            "held_out_images": len(self.get_held_out_images()),
            "classes": self.get_classifier().num_classes,
            "seeds": self.config.seeds,
            "attack": {
                "attack": settings.attack,
                "norm": settings.norm,
                "eps": settings.eps,
                **settings.overrides,
            },
            "perturbations": self._run_summaries,
            "devices": f"{jax.device_count()} x {jax.devices()[0].device_kind}",
            "versions": {"uapjax": __version__, "jax": jax.__version__},
        }

    def save(
        self,
        rows: Sequence[Mapping[str, Any]],
        figure: plots.Figure,
        *,
        suffix: str = "",
        gallery: plots.Figure | None = None,
        summary: Table | None = None,
        **extra_fields: Any,
    ) -> None:
        """Write result files whose stem is the script's name and `suffix`, and print the table.

        Args:
            rows: The table, for STEM.json and STEM.csv.
            figure: For STEM.png and STEM.pdf.
            suffix: Distinguishes the results of one script, such as "_rates".
            gallery: For STEM_gallery.png and STEM_gallery.pdf.
            summary: For STEM.md and STEM.tex. It is printed in place of `rows`.
            **extra_fields: Further fields of STEM.json.
        """
        stem = self.name + suffix
        record = {"setup": self._describe_setup(), "rows": rows, **extra_fields}
        files = {
            f"{stem}.json": storage.to_json(record, indent=1).encode(),
            f"{stem}.csv": Table(rows).to_csv().encode(),
            **plots.render_files(figure, stem),
        }
        if gallery:
            files |= plots.render_files(gallery, f"{stem}_gallery")
        if summary:
            files[f"{stem}.md"] = summary.to_markdown().encode()
            files[f"{stem}.tex"] = summary.to_latex().encode()
        # Other scripts may be saving concurrently.
        with self.output_directory.acquire_lock(wait=True):
            outputs.write_outputs(self.output_directory, files)
        table = summary or Table(rows[:_MAX_PRINTED_ROW_COUNT])
        hosts.print_on_primary(
            f"{table}\n{self.output_directory}/{stem}: .json, .csv, .png and .pdf\n"
        )


def _inherit_overrides(settings: AttackSettings, factory: AttackFactory) -> dict[str, Any]:
    """Return those of `settings.overrides` that apply to the attack of `factory`.

    Built-in attacks share settings by name. A user's attack shares none with another attack.
    """
    has_user_attack = ":" in factory.name or ":" in settings.attack
    if has_user_attack and factory.name != settings.attack.strip():
        return {}
    return {key: value for key, value in settings.overrides.items() if factory.find_key(key)}


@dataclasses.dataclass(frozen=True)
class _PresetFlag:
    preset: str = "smoke"


def run_study[Config: ExperimentConfig](
    experiment: Callable[[Study[Config]], None],
    config_class: type[Config],
    presets: Mapping[str, Mapping[str, Any]] | None = None,
    all_models: bool = False,
) -> None:
    """Parse the command line, and call `experiment` with the `Study` that it describes.

    Args:
        experiment: The script's main function. The stem of its file names the result files.
        config_class: The dataclass whose fields are the script's flags.
        presets: The script's values for each preset name. They override the shared preset, and
            flags override both.
        all_models: Use all of --models, and not only the first.
    """
    with handle_cli_errors():
        preset_flag, argv = parse_known_flags(_PresetFlag, add_help=False)
        check_choice("preset", preset_flag.preset, get_presets())
        script_defaults = (presets or {}).get(preset_flag.preset, {})
        defaults = config_class(**{**get_presets()[preset_flag.preset], **script_defaults})
        config = parse_flags(
            config_class, argv, default=defaults, description=ExperimentConfig.__doc__
        )
        with initialize_runtime(config.cluster):
            _get_attack_factory.cache_clear()
            factory = _get_attack_factory(config.settings.attack)
            overrides = _inherit_overrides(defaults.settings, factory)
            overrides |= parse_attack_flags(factory, config.settings.argv)
            settings = dataclasses.replace(config.settings, overrides=overrides)
            config = dataclasses.replace(config, settings=settings)
            experiment(Study(config, Path(inspect.getfile(experiment)).stem, all_models))
