import doctest
import inspect
import re
from pathlib import Path

import jax
import numpy as np
import optax
import pytest

import jaxsure
from tests.helpers import compute_mse

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "BUILD_NOTES.md", *sorted(ROOT.glob("docs/*.md"))]


def extract_examples(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


def check_example_result(result, variables):
    """Rejects a result that the identity, or a function that returns NaN, would give."""
    if isinstance(result, jaxsure.Risk):
        assert 0 < result.value < np.var(variables["y"])
    elif result is variables.get("gradient"):
        assert 0 < optax.tree.norm(result) < np.inf
    elif isinstance(result, jaxsure.Reconstruction):
        assert np.isfinite(result.images).all()
        assert np.ptp(result.images) > 0
    else:
        noisy = variables["noisy" if "noisy" in variables else "movie"]
        output = np.asarray(result.output if isinstance(result, jaxsure.Assessment) else result)
        assert np.diff(output).std() < 0.8 * np.diff(noisy).std()
        if "clean" in variables:
            assert compute_mse(output, variables["clean"]) < 0.5 * compute_mse(
                noisy, variables["clean"]
            )


@pytest.mark.parametrize("page", list(filter(extract_examples, PAGES)), ids=lambda page: page.name)
def test_examples_produce_valid_results(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    variables = {}
    exec("\n".join(extract_examples(page)), variables)
    names = variables.keys() & {"risk", "result", "denoised", "gradient"}
    assert names
    for name in names:
        check_example_result(variables[name], variables)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve_to_files_and_headings(page):
    for path, anchor in re.findall(r"\]\(([^):#]*)#?([^):]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]


FUNCTIONS = [name for name in jaxsure.__all__ if inspect.isfunction(getattr(jaxsure, name))]


@pytest.mark.usefixtures("quick_compilation")
@pytest.mark.parametrize("name", FUNCTIONS)
def test_public_docstring_lists_arguments_and_passes_doctest(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    function = getattr(jaxsure, name)
    text, signature = inspect.getdoc(function), inspect.signature(function)
    assert [argument for argument in signature.parameters if argument not in text] == []
    assert ("Returns:" in text) == (signature.return_annotation is not None)
    names = {"jax": jax, "jnp": jax.numpy, "np": np, "jaxsure": jaxsure}
    example = doctest.DocTestParser().get_doctest(text, names, name, None, None)
    assert example.examples
    doctest.DebugRunner().run(example)
