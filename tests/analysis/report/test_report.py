import os
import shutil
from importlib.resources import files

import nbformat
import pytest
from nbclient import NotebookClient
from playwright.sync_api import sync_playwright

from trainsdc.analysis import check_claims
from trainsdc.cli.main import main
from trainsdc.store.store import Store

NAME = "=<script>alert(1)</script> & $x_{ \\input"
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]


@pytest.fixture(scope="session")
def mixed(built_once, small):
    one_layer = [*small, "model.config.num_hidden_layers=1", "fault.layer=0"]
    return built_once("mixed", lambda store: fill(store, one_layer))


def fill(store, small):
    """A little of everything: two phases, protections, a k sweep, traces, a screen, a diverged and a missing run."""
    shared = [*small, f"store={store}", f"model.name='{NAME}'", "train.steps=16", "fault.bit_pool=no_top_exponent"]
    for command, *settings in (
        ("run", "fault.module=q_proj,v_proj", "fault.phase=forward,backward"),
        ("run", "fault.module=random", "fault.phase=random", "fault.rate=1", "protection=none,qk_recompute"),
        ("run", "protection=exponent_scaling", "protection.exponent_scaling.k=0,9"),
        ("run", "protection=exponent_scaling", "fault=none"),
        ("run", "fault.bit_pool=any", "fault.elements=100%", "train.on_nonfinite=propagate"),
        ("run", "fault.lasting=permanent", "fault.onset=12", "recovery=evict"),
        ("trace", "fault.phase=forward,backward"),
        ("screen", "fault.phase=forward,backward", "screen.faults=4", "screen.snapshots=1"),
    ):
        assert main([command, "-m", *shared, *settings]) == 0
    next(path for path in sorted(store.glob("runs/*/record.json")) if '"v_proj"' in path.read_text()).unlink()
    assert main(["report", str(store), "--export", str(store / "figures")]) == 0


def test_the_report_in_a_browser(mixed):
    chromium = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if not chromium:
        assert not os.environ.get("CI"), "CI must have a browser"
        pytest.skip("no Chromium on PATH")
    address, requests, complaints = (mixed / "report.html").as_uri(), [], []
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=chromium, args=QUIET).new_page()
        page.on("request", lambda request: requests.append(request.url))
        for event in ("console", "pageerror", "dialog"):
            page.on(event, lambda complaint: complaints.append(complaint))
        page.goto(address)
        widths = page.evaluate("[...document.images].map(image => image.naturalWidth)")
        text, headings = page.inner_text("body"), page.locator("h2").all_inner_texts()
        assert page.locator("script").count() == 0 and page.locator("#opening img").count() == 1
        numbers = page.locator("#verdicts td:first-child").all_inner_texts()
    assert numbers == [*map(str, check_claims(mixed).query("verdict != 'not run'")["number"].unique())] != []
    assert [url for url in requests if not url.startswith("data:")] == [address] and not complaints
    assert len(widths) >= 9 and min(widths) > 0
    assert (headings[0], headings[-1]) == ("Findings", "Provenance") and "would add" not in text
    assert NAME in text and "1 diverged" in text and "1 incomplete" in text


def test_exports_keep_a_users_name_as_text(mixed):
    folder = mixed / "figures"
    assert (folder / "modules-1.pdf").read_bytes().startswith(b"%PDF") and (folder / "modules-1.png").exists()
    assert f",'{NAME}," in (folder / "provenance-1.csv").read_text()
    latex = (folder / "provenance-1.tex").read_text()
    assert r"\& \$x\_\{ \textbackslash input" in latex and "<" not in latex


@pytest.mark.parametrize("name", ["characterization", "ablation", "one_run"])
def test_the_notebooks_run(mixed, name, monkeypatch):
    monkeypatch.setenv("TRAINSDC_STORE", str(mixed))
    notebook = nbformat.reads(files("trainsdc.analysis").joinpath(f"notebooks/{name}.ipynb").read_text(), 4)
    NotebookClient(notebook, timeout=120).execute()
    assert any("image/png" in output.get("data", {}) for cell in notebook.cells for output in cell.get("outputs", []))


def test_a_store_of_one_run_and_of_none_finished(filled, cli):
    assert "one seed" in cli("report", filled).out
    page = (filled / "report.html").read_text()
    assert "would add" in page and "not run" not in page and 'id="verdicts"' not in page and 'id="opening"' in page
    assert set(check_claims(filled)["verdict"]) == {"not run"}
    next(filled.glob("runs/*/record.json")).unlink()
    assert "1 incomplete" in cli("report", filled).out


def test_an_empty_store_says_what_to_run(store, cli):
    Store(store).create()
    outcome = cli("report", store)
    assert outcome.code == 2 and "trainsdc run" in outcome.err
