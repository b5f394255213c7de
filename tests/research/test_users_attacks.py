"""A user's attack, such as the one in the docs, works through flags, sweeps and experiments."""

import enum
import json
import re
import typing
from collections.abc import Callable

import numpy as np
import pytest

import uapjax
from tests.attacks.test_fit import BALL, SignAscent
from tests.helpers import ROOT, make_random_images
from tests.research.test_experiments import run_script
from uapjax.research.attack_factory import AttackFactory
from uapjax.research.flags import parse_attack_flags
from uapjax.research.sweeps.grid import expand_grid

ATTACK_NAME = "my_attacks.py:LowFrequency"
INPUTS = {"model": "tests.helpers:make_random_affine_model", "data": "x.npy", "held_out": "y.npy"}


@pytest.fixture
def project_directory(tmp_path, monkeypatch):
    """The working directory, with two sets of images and the attack from docs/extending.md."""
    page = (ROOT / "docs/extending.md").read_text()
    (tmp_path / "my_attacks.py").write_text(re.search(r"# my_attacks.py\n(.*?)```", page, re.S)[1])
    np.save(tmp_path / "x.npy", make_random_images(40, seed=0))
    np.save(tmp_path / "y.npy", make_random_images(40, seed=1))
    monkeypatch.chdir(tmp_path)
    return tmp_path


def build_from_flags(attack, flags):
    factory = AttackFactory(attack)
    return factory.build(BALL, parse_attack_flags(factory, flags.split()))


def test_craft_with_user_attack_accepts_its_fields_as_flags(project_directory, cli):
    command = ["craft", "--model", INPUTS["model"], "--data", "x.npy", "--eps", 0.1]
    command += ["--attack", ATTACK_NAME]
    assert cli(*command, "--bands", 1, "--out", "run")[0] == 0
    perturbation = uapjax.load_perturbation("run")
    assert perturbation.meta["attack"]["bands"] == 1
    assert np.ptp(perturbation.delta) < 1e-6 < perturbation.linf
    assert "did you mean 'bands'" in cli(*command, "--band", 1, "--out", "other")[2]
    assert re.search(r"--bands VALUE\W+How many.*default:\W+8", cli(*command, "--help")[1], re.S)


def test_sweep_with_user_and_builtin_attacks_reports_both(project_directory):
    attacks = [{"name": ATTACK_NAME, "bands": [1, 4]}, {"name": "noise", "gradients": 200}]
    results = uapjax.sweep(INPUTS | {"eps": [0.05, 0.1], "seed": [0, 1], "attack": attacks}, "out")
    assert [result.error for result in results] == [None] * 12
    rows = uapjax.report("out").rows
    assert [(row["bands"], row["n"]) for row in rows] == [(1, 2), (4, 2)] * 2 + [(None, 2)] * 2
    assert rows[3]["fooling rate"] > rows[1]["fooling rate"]
    assert "LowFre" in (project_directory / "out/report.tex").read_text()
    assert (project_directory / "out/report_history.png").stat().st_size > 20_000


def test_experiment_with_user_attack_records_its_settings(project_directory, monkeypatch):
    attack_flags = ("--attack", ATTACK_NAME, "--bands", 3)
    run_script(monkeypatch, "sample_size", *attack_flags, "--sizes", 16, "--seeds", 0)
    setup = json.loads((project_directory / "out/sample_size.json").read_text())["setup"]
    assert setup["attack"] == {"attack": ATTACK_NAME, "norm": "linf", "eps": "0.3", "bands": 3}


def test_sweep_with_class_and_instances_keeps_instance_settings(project_directory):
    instances = [SignAscent(BALL, rows=1), uapjax.presets.classic(BALL, gradients=80)]
    assert [cell.attack for cell in expand_grid(INPUTS | {"attack": instances})] == instances
    config = INPUTS | {"attack": [SignAscent, *instances], "eps": 0.2, "rows": [2, 4]}
    results = uapjax.sweep(config, "out")
    assert [getattr(result.cell.attack, "rows", None) for result in results] == [2, 4, 1, None]
    for result in results:
        assert result.scores[0]["linf"] > 0
        assert result.cell.attack.ball.radius == 0.2


class Side(enum.Enum):
    LEFT = 0
    RIGHT = 1


class AllFieldTypes(uapjax.Attack):
    count: int
    seed: int = 0
    on: bool = True
    off: bool = False
    band: tuple[int, float] = (0, 0.0)
    mode: typing.Literal["a", "B"] = "a"
    side: Side = Side.LEFT
    limit: "float | None" = 1.0
    name: str = ""


def test_attack_flags_convert_to_every_field_type():
    flags = "--count -3 --attack-seed=7 --no-on --off --band 2 1/4 --mode b --side right"
    flags += " --limit None --attack-name Ab:c"
    expected = AllFieldTypes(BALL, -3, 7, False, True, (2, 0.25), "B", Side.RIGHT, None, "Ab:c")
    assert build_from_flags(AllFieldTypes, flags) == expected


def test_attack_flags_when_repeated_take_last_value():
    attack = build_from_flags(AllFieldTypes, "--count 1 --no-on --Count 1e3 --on --off no")
    assert (attack.count, attack.on, attack.off) == (1000, True, False)


def test_attack_flags_without_required_field_raise():
    with pytest.raises(uapjax.InputError, match="needs the setting 'count'"):
        build_from_flags(AllFieldTypes, "")


def test_expand_grid_with_reserved_name_and_tuple_field_sets_the_fields():
    config = INPUTS | {"attack": AllFieldTypes, "eps": 0.1, "count": 1, "seed": 5, "attack_seed": 6}
    (cell,) = expand_grid(config | {"band": [1, 2]})
    assert (cell.seed, cell.attack.seed, cell.attack.band) == (5, 6, (1, 2.0))
    assert len(expand_grid(config | {"band": [[1, 2], [3, 4]]})) == 2


type Weight = float
type Weights = tuple[Weight, ...] | None
type Hook = Callable[[float], float]


class AliasedFields(uapjax.Attack):
    weight: Weight = 0.5
    weights: Weights = None
    hook: bool | Hook = False


def test_attack_flags_with_type_aliases_convert_to_the_aliased_types():
    attack = build_from_flags(AliasedFields, "--weight 2 --weights 1 1/4 --hook numpy:sqrt")
    assert attack == AliasedFields(BALL, 2.0, (1.0, 0.25), np.sqrt)
    assert isinstance(attack.weight, float)
    assert isinstance(attack.weights[0], float)
    assert build_from_flags(AliasedFields, "--hook").hook is True


class PartField(uapjax.Attack):
    part: int | uapjax.Ball | None = None


def test_attack_flags_with_part_field_accept_integer_or_reference(tmp_path):
    (tmp_path / "parts.py").write_text("import uapjax\nBALL = uapjax.Ball('l2', 1)\n")
    assert build_from_flags(PartField, "--part 32").part == 32
    attack = build_from_flags(PartField, f"--part {tmp_path}/parts.py:BALL")
    assert attack.part == uapjax.Ball("l2", 1)
