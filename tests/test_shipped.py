"""The results in docs/results, and all that the docs take from them."""

import re
import shutil
import tarfile

import figures
import pytest
import sample
import tables
from design import PARTS, SHIPPED

from pages import ROOT
from trainsdc.analysis.store.archives import SUFFIX
from trainsdc.analysis.store.contents import StoreContents
from trainsdc.analysis.store.records import read_document, write_document

FINDINGS = ROOT / "docs/findings/reproduction.md"
ESTIMATE = re.compile(r"[-+.\de]+ \[[-+.\de]+, [-+.\de]+\]")


def test_they_are_small_and_hold_only_tables_of_parts_that_the_design_has():
    assert sum(path.stat().st_size for path in SHIPPED.rglob("*")) < 10**7
    for path in SHIPPED.rglob(f"*{SUFFIX}"):
        assert path.relative_to(SHIPPED).as_posix().removesuffix(SUFFIX) in PARTS
        with tarfile.open(path) as archive:
            assert {name.rpartition(".")[2] for name in archive.getnames()} == {"json", "parquet"}


def test_the_docs_tables_are_those_of_the_results_and_so_are_the_estimates_in_their_text():
    pages = {page: page.read_text() for page in tables.PAGES}
    assert len(tables.BLOCK.findall(pages[FINDINGS])) > 10
    for page, text in pages.items():
        assert tables.filled(text) == text, f"Run scripts/reproduce --draw, for {page}."
    in_tables = "".join(found[0] for found in tables.BLOCK.finditer(pages[FINDINGS]))
    assert set(ESTIMATE.findall(" ".join(pages[FINDINGS].split()))) == set(ESTIMATE.findall(in_tables))


@pytest.mark.slow
def test_every_figure_of_the_findings_is_drawn_from_them():
    drawn = {name for name, figure in figures.figures() if figure.axes}
    assert set(re.findall(r"figures/(\w+)\.png", FINDINGS.read_text())) <= drawn
    assert drawn <= {path.stem for path in figures.FIGURES.glob("*.png")}


@pytest.mark.parametrize(
    ("device", "factor", "verdict"),
    [
        (None, 1, "the same bits"),
        (None, 1.001, "differs"),
        ("other", 1.001, "within the tolerance"),
        ("other", 9, "differs"),
    ],
)
def test_a_repeated_run_must_have_the_same_bits_on_the_same_processor(filled, tmp_path, device, factor, verdict):
    again = shutil.copytree(filled, tmp_path / "again")
    [path] = again.glob("runs/*/record.json")
    record = read_document(path)
    record["metrics"]["kl"] *= factor
    record["environment"]["device"] = device or record["environment"]["device"]
    write_document(path, record)
    [row] = sample.compare(StoreContents(again), StoreContents(filled))
    assert row["verdict"] == verdict
