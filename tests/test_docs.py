"""The manual's examples run, its links resolve, and its generated pages match the code."""

import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import polars as pl
import pytest

import influence

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md")), ROOT / "data/README.md", ROOT / "CHANGELOG.md"]


def find_code_blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.S | re.M)


def read_pairs(path):
    return set(pl.read_csv(path).select("user", "item").rows())


def test_examples_run_after_those_of_the_readme(tmp_path, monkeypatch):
    """`make` is a dry run, since it would install the package and start these tests again."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    shell_stubs = f'make() {{ command make -n -C "{ROOT}" "$@"; }}; source() {{ :; }}\n'
    for page in PAGES:
        script = shell_stubs + "".join(find_code_blocks(page, "sh"))
        result = subprocess.run(["bash", "-euc", script], capture_output=True, text=True)
        assert result.returncode == 0, f"{page.name}: {result.stderr}"
        exec("".join(find_code_blocks(page, "python")), {})

    for first_path, second_path in [("monday.csv", "tuesday.csv"), ("emails.csv", "next-emails.csv")]:
        first_pairs = read_pairs(first_path)
        second_pairs = read_pairs(second_path)
        assert len(first_pairs) == len(second_pairs) == 50
        assert first_pairs.isdisjoint(second_pairs)
    assert {user for user, _ in read_pairs("next-emails.csv")}.isdisjoint(pl.read_csv("opt-outs.csv")["user"])
    paper_options = influence.load("paper-run").options
    assert (paper_options.model, paper_options.embedding, paper_options.instance_norm) == ("gat", "netsmf", True)


def test_demo_is_short_says_it_is_simulated_and_deepinf_beats_counting(cli, tmp_path):
    result = cli("demo", "--out", tmp_path / "run")
    assert result.code == 0
    assert "simulated" in result.out
    assert "followee" in result.out
    assert result.out.count("\n") < 20
    auc = {name: float(value) for name, value in re.findall(r"^([a-z]+) +(0\.\d+)", result.out, re.M)}
    assert min(auc["temporal"], auc["gat"], auc["gcn"], auc["pscn"]) > max(auc["count"] + 0.2, 0.8)
    assert influence.load(tmp_path / "run").options.model == "temporal"


@pytest.mark.parametrize("command", ["train", "evaluate"])
def test_top_level_scripts_run_their_commands(command):
    arguments = [sys.executable, ROOT / f"{command}.py", "--help"]
    result = subprocess.run(arguments, capture_output=True, text=True, check=True)
    assert f"influence {command}" in result.stdout


@pytest.mark.parametrize("name", ["cli.md", "python-api.md", "features.md"])
def test_generated_page_is_current(name):
    generate_page = runpy.run_path(str(ROOT / "docs/generate.py"))["generate_page"]
    assert (ROOT / "docs" / name).read_text(encoding="utf-8") == generate_page(name), "run python docs/generate.py"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve_to_files_and_headings(page):
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / name if name else page
        assert target.exists(), name
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
