"""Generate docs/api.md from the signatures and docstrings of the public names.

    python scripts/api_reference.py

griffe parses the source without importing it, so the page does not depend on the Python version.
"""

import copy
import re
import textwrap
from pathlib import Path
from typing import Any

import griffe

ROOT = Path(__file__).parents[1]
PAGE_PATH = ROOT / "docs/api.md"
INTRODUCTION = """# API reference

This page lists every public name with its docstring. Start with the [tutorial](tutorial.md); the
[Python guide](python.md) explains how the names work together.
`python scripts/api_reference.py` generates this page from the source."""

# The public API: for each section of the page, its names and their public members. Members that
# are not listed are internal. "*" stands for every documented field that the class declares.
SECTIONS = {
    "The audit": {
        "audit_model": "",
        "AuditResult": """protocol n fooling_rate interval robust_accuracy
            robust_accuracy_interval clean_accuracy random_fooling_rate draws attack perturbation
            rows warnings to_dict""",
    },
    "Models": {
        "load_model": "",
        "Classifier": """params input_shape class_names architecture precision accelerator_rewrite
            from_function from_nnx from_linen from_torch features activations prepare
            disable_rewrite with_params replace assumed_normalization""",
        "Encoder": "with_head zero_shot",
        "RandomizedClassifier": "from_function with_draw",
        "ensemble": "",
        "Preprocessing": "resize interpolation squash pad",
        "check_model": "",
    },
    "Images": {
        "load_data": "",
        "Reader": "of subset name pixels",
    },
    "Threats": {
        "Ball": "norm radius measure project sample pixel_scale",
        "Patch": "size mask delta_shape project sample pixel_scale put",
        "perturb": "",
        "transforms": "Chain Transform Jpeg Blur Brightness Resize Rotate",
        "with_surrogate_gradient": "",
    },
    "Attacks": {
        "ProjectedNoise": "*",
        "DataFree": "",
        "GradientFree": "*",
        "UniversalDeepFool": "*",
        "FastUniversalDeepFool": "*",
        "presets": """classic spgd sga df_uap cosine_uap fg_uap dm_uap tsc_uap gd_uap trm_uap
            psp_uap""",
    },
    "Running an attack": {
        "craft": "",
        "fit": "",
        "FitResult": "delta history scores steps state",
        "evaluate": "",
        "compute_fooling_rate": "",
        "Perturbation": """delta ball meta history of linf l2 size patch input_shape history_steps
            show goal_met pass_rates target target_name preprocessing
            fit_fingerprints apply save""",
        "load_perturbation": "",
    },
    "One image at a time": {
        "deepfool": "",
        "minimal_perturbations": "",
        "DeepFoolResult": "perturbation label steps success gradients",
    },
    "Sweeps": {
        "sweep": "",
        "report": "",
    },
    "Training and analysis": {
        "train": "",
        "Training": "epochs batch_size learning_rate optimizer adversary num_images",
        "adversaries": "PerturbationPool UniversalAdversary",
        "analysis": """at_l2_norm baseline_directions rates_by_norm cosine_matrix label_graph
            boundary_normals random_unit_rows adversarial_training finetune_rounds
            sample_subspace spectrum transfer_matrix""",
    },
    "Parts for your own attack": {
        "Attack": """ball with_defaults plan init step validate done delta summary
            reset_schedule vary_trial with_delta for_warm_start for_budget""",
        "Batch": "images labels mask index axis outputs of total mean in_parts keys",
        "Plan": "batch_size steps validate_every sharded vmappable precision uses_outputs",
        "with_restarts": "",
        "Parameterization": "encode decode project",
        "setting": "",
        "static": "",
        "losses": "cross_entropy margin log_odds smooth_error lead takeover logit_cosine cosine",
        "estimators": "Minibatch NearestFirst Aggregated",
        "schedules": "",
        "tiles": "repeat fold project",
        "views": "random_view",
    },
    "Errors": {
        "InputError": "",
    },
}
# `uapjax` does not export these classes. Each is the return type of the function named here.
RESULT_TYPES = {"AuditResult": "audit_model", "FitResult": "fit", "DeepFoolResult": "deepfool"}
FIELD_SPECIFIERS = ("setting", "static", "field")


def get_object(package: Any, name: str) -> Any:
    """Return griffe's module, class or function for a name in `SECTIONS`."""
    if name in RESULT_TYPES:
        return_type = package[RESULT_TYPES[name]].returns
        return package.modules_collection[return_type.canonical_path]
    return package[name]


def is_field(member: Any) -> bool:
    return member.is_attribute and "property" not in member.labels


def get_members(owner: Any, member_names: str) -> list[Any]:
    """Return the members of a class or module that its entry in `SECTIONS` lists."""
    members = []
    for name in member_names.split():
        if name == "*":
            fields = filter(is_field, owner.members.values())
            members += [field for field in fields if get_field_description(field)]
        else:
            members.append(owner[name])
    return members


def parse_docstring(definition: Any) -> list[Any]:
    """Return the Google-style sections of a docstring."""
    if definition.docstring is None:
        return []
    # A docstring without a parent does not take type annotations from the signature.
    return griffe.Docstring(definition.docstring.value).parse(
        "google", returns_multiple_items=False, warnings=False
    )


def get_field_description(field: Any) -> str:
    """Return the docstring under `field`, or else its entry in its class's Attributes section."""
    if field.docstring:
        return field.docstring.value
    for section in parse_docstring(field.parent):
        if isinstance(section, griffe.DocstringSectionAttributes):
            return next((item.description for item in section.value if item.name == field.name), "")
    return ""


def get_field_default(field: Any) -> Any:
    """Return the expression of the default of `field`, or None if it has no constant default."""
    call = field.value
    if not isinstance(call, griffe.ExprCall) or call.canonical_name not in FIELD_SPECIFIERS:
        return field.value
    for argument in call.arguments:
        if not isinstance(argument, griffe.ExprKeyword):
            return argument
        if argument.name == "default":
            return argument.value
    return None


def join_lines(text: str) -> str:
    return " ".join(text.split())


def render_item(label: str, description: str) -> str:
    return f"- {label}: {join_lines(description)}".removesuffix(": ")


def render_text(text: str) -> str:
    """Return `text` with each doctest in a code fence. tests/test_docs.py skips `text` fences."""
    return re.sub(r"^>>>.*(\n.+)*", r"```text\n\g<0>\n```", text, flags=re.MULTILINE)


def render_section(section: Any) -> str:
    """Return one section of a docstring as Markdown."""
    match section.kind.value:
        case "text":
            return render_text(section.value)
        case "parameters" | "attributes":
            items = [render_item(f"`{item.name}`", item.description) for item in section.value]
            return "\n".join(items)
        case "returns" | "yields":
            (item,) = section.value
            # griffe splits a leading "name (shape):" from the description.
            label = join_lines(f"{item.name} ({item.annotation})" if item.annotation else item.name)
            description = f"{label}: {item.description}" if label else item.description
            return render_item(f"**{section.kind.value.title()}**", description)
        case "raises":
            return "\n".join(
                render_item(f"**Raises** `{item.annotation}`", item.description)
                for item in section.value
            )
        case "examples":
            return "\n\n".join(render_text(text) for _, text in section.value)
        case "admonition" if section.value.kind == "example":
            return render_text(section.value.description)
        case "admonition":
            return f"**{section.title}**: {join_lines(section.value.description)}"
    raise ValueError(f"unsupported docstring section {section.kind.value!r}")


def join_blocks(blocks: list[str]) -> str:
    """Separate Markdown blocks by blank lines, but join adjacent lists into one."""
    text = ""
    for block in filter(None, blocks):
        is_list_continued = block.startswith("- ") and text.rpartition("\n")[2].startswith("- ")
        text += "\n" if is_list_continued else "\n\n"
        text += block
    return text.lstrip("\n")


def render_signature(function: Any, name: str) -> str:
    """Return the signature of `function` without type annotations."""
    untyped = griffe.Function(name, parameters=griffe.Parameters())
    for parameter in map(copy.copy, function.parameters):
        if parameter.name not in ("self", "cls"):
            parameter.annotation = None
            untyped.parameters.add(parameter)
    return f"`{untyped.signature()}`"


def render_field(field: Any) -> str:
    default = get_field_default(field)
    label = field.name if default is None else f"{field.name}={default}"
    return render_item(f"`{label}`", get_field_description(field))


def render_member(member: Any, prefix: str) -> str:
    """Return a list item with the summary of `member`, and the rest of its docstring indented."""
    name = prefix + member.name
    label = render_signature(member, name) if member.is_function else f"`{name}`"
    docstring = join_blocks([render_section(section) for section in parse_docstring(member)])
    summary, _, details = docstring.partition("\n\n")
    separator = "\n" if details.startswith(("- ", "```")) else "\n\n"
    return (render_item(label, summary) + separator + textwrap.indent(details, "  ")).rstrip()


def render_entry(package: Any, name: str, member_names: str) -> str:
    """Return the heading, signature, description, fields, other sections and members of a name."""
    definition = get_object(package, name)
    members = get_members(definition, member_names)
    fields = [member for member in members if is_field(member)]
    descriptions = []
    details: list[str] = []
    for section in parse_docstring(definition):
        if section.kind.value == "text" and not details:
            descriptions.append(render_section(section))
        elif section.kind.value != "attributes" or not fields:
            details.append(render_section(section))

    signature = render_signature(definition, name) if definition.is_function else ""
    prefix = f"{name}." if definition.is_module else "."
    member_items = [render_member(member, prefix) for member in members if not is_field(member)]
    field_items = map(render_field, fields)
    return join_blocks(
        [f"### {name}", signature, *descriptions, *field_items, *details, "\n".join(member_items)]
    )


def render_page() -> str:
    """Return the contents of docs/api.md."""
    package = griffe.load(
        "uapjax", search_paths=[ROOT], try_relative_path=False, allow_inspection=False
    )
    blocks = [INTRODUCTION]
    for title, entries in SECTIONS.items():
        blocks.append(f"## {title}")
        blocks += [render_entry(package, name, members) for name, members in entries.items()]
    return "\n\n".join(blocks) + "\n"


if __name__ == "__main__":
    PAGE_PATH.write_text(render_page(), encoding="utf-8")
