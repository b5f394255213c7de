"""The examples in the docs run, their links resolve, and the API reference matches the source."""

import re
import runpy
import shlex
import textwrap

import pytest

import uapjax
from tests.helpers import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
CODE_BLOCK = re.compile(r"^```(\w+)\n(.*?)^```", re.DOTALL | re.MULTILINE)
RELATIVE_LINK = re.compile(r"\]\((?!https:)([^)#]*)#?([^)]*)\)")
parametrize_pages = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def list_anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text("utf-8").lower(), re.MULTILINE)
    return [re.sub(r"[^\w-]", "", heading.replace(" ", "-")) for heading in headings]


@pytest.fixture(scope="module")
def api_reference():
    """The global variables of scripts/api_reference.py."""
    pytest.importorskip("griffe")
    return runpy.run_path(ROOT / "scripts/api_reference.py")


@pytest.fixture
def render_source(api_reference):
    """A function that renders the API reference's entry for a name in a module's source."""
    import griffe

    def render(source, name, member_names=""):
        with griffe.temporary_visited_module(textwrap.dedent(source)) as module:
            return api_reference["render_entry"](module, name, member_names).splitlines()

    return render


@parametrize_pages
def test_code_blocks_run_without_error(page, cli, tmp_path, monkeypatch):
    """`text` blocks need downloads or hardware, and are skipped."""
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": __name__}
    for language, code in CODE_BLOCK.findall(page.read_text("utf-8")):
        assert language in ("python", "toml", "sh", "text")
        if language == "python":
            exec(code, namespace)
        if language == "toml" or re.match(r"# \w+\.py\n", code):
            file_name = code.splitlines()[0].removeprefix("# ")
            (tmp_path / file_name).write_text(code, "utf-8")
        if language == "sh":
            for arguments in re.findall(r"^uapjax (.*)", code, re.MULTILINE):
                exit_status, _, stderr = cli(*shlex.split(arguments, comments=True))
                assert exit_status == 0, stderr


@parametrize_pages
def test_relative_links_point_to_existing_files_and_headings(page):
    for path, anchor in RELATIVE_LINK.findall(page.read_text("utf-8")):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            assert anchor in list_anchors(target)


def test_api_reference_lists_every_exported_name(api_reference):
    listed_names = {name for entries in api_reference["SECTIONS"].values() for name in entries}
    assert set(uapjax.__all__) <= listed_names


def test_api_reference_is_up_to_date(api_reference):
    committed_page = api_reference["PAGE_PATH"].read_text("utf-8")
    assert committed_page == api_reference["render_page"](), "run scripts/api_reference.py"


def test_api_reference_describes_every_listed_member(api_reference):
    """A field needs a docstring or an entry under Attributes: a comment is not rendered."""
    page = api_reference["render_page"]()
    assert re.findall(r"^- `([^`]*)`$", page, re.MULTILINE) == []


def test_render_entry_for_function_shows_every_docstring_section(render_source):
    source = '''
        def scale(images: Array, *, factor: float = 2.0) -> Array:
            """Scale the images.

            Args:
                images: (N, H, W, C),
                    in [0, 1].

            Returns:
                (N, H, W, C): the scaled images.

            Raises:
                InputError: if `factor` is negative.

            Example:
                >>> scale(1)
                2.0

            References:
                Author, Title.
            """
    '''
    assert render_source(source, "scale") == [
        "### scale",
        "",
        "`scale(images, *, factor=2.0)`",
        "",
        "Scale the images.",
        "",
        "- `images`: (N, H, W, C), in [0, 1].",
        "- **Returns**: (N, H, W, C): the scaled images.",
        "- **Raises** `InputError`: if `factor` is negative.",
        "",
        "```text",
        ">>> scale(1)",
        "2.0",
        "```",
        "",
        "**References**: Author, Title.",
    ]


def test_render_entry_for_class_shows_documented_fields_and_listed_methods(render_source):
    source = '''
        class Attack:
            """An attack.

            Attributes:
                ball: The threat.
            """

            ball: Threat
            steps: int = setting(5, budget=True)
            """The step count."""
            axis: str | None = static(default=None)
            """The mesh axis."""
            cache: Any = None

            def init(self, key: Array) -> Array:
                """Return the first state.

                Args:
                    key: A PRNG key.
                """

            def reset(self) -> None:
                """An internal method."""
    '''
    assert render_source(source, "Attack", "* init") == [
        "### Attack",
        "",
        "An attack.",
        "",
        "- `ball`: The threat.",
        "- `steps=5`: The step count.",
        "- `axis=None`: The mesh axis.",
        "- `.init(key)`: Return the first state.",
        "  - `key`: A PRNG key.",
    ]
