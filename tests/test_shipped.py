"""The results in docs/results, and all that the docs take from them."""

import io
import re
import shutil
import tarfile

import figures
import numpy as np
import pandas as pd
import pytest
import sample
import shipped
import tables
from design import PARTS, SHIPPED

from pages import ROOT
from trainsdc.analysis.store.archives import SUFFIX
from trainsdc.analysis.store.contents import StoreContents
from trainsdc.analysis.store.records import read_document, write_document
from trainsdc.analysis.tables.recovery import localization, recovery_runs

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


@pytest.mark.parametrize(
    ("new", "gap"), [([2, np.nan, 3], 0), ([2.5, np.nan, 3], 0.5), ([2, 9, 3], np.inf), ([2, np.nan], np.inf)]
)
def test_a_loss_that_is_not_finite_must_be_so_in_both_runs(new, gap):
    assert sample.largest_gap(np.array(new), np.array([2, np.nan, 3])) == gap


def table_after(page, words):
    """The cells of the table whose heading starts with these words."""
    text = (ROOT / "docs/findings" / page).read_text()
    lines = text[text.index(f"| {words}") :].partition("\n\n")[0].splitlines()[2:]
    return [[cell.strip() for cell in line.strip("|").split("|")] for line in lines]


def test_the_table_of_defences_has_the_shipped_figures_at_width_64(cli):
    printed = cli("results", SHIPPED / "leaderboard_operators", "--view=leaderboard", "--format=csv").out
    board = pd.read_csv(io.StringIO(printed))
    rows = table_after("defences.md", "Defence | Transient")[1:]
    assert len(rows) == board["defence"].nunique() - 1  # Skipping shares a row.
    for name, *cells in rows:
        defence = re.search("`(.*?)`", name)[1].replace(
            "sdcguard", f"sdcguard, sdcguard.every={20 if '20' in name else 1}"
        )
        stated = [[float(number) for number in re.findall(r"[\d.]+", cells[column])] for column in (0, 2, 4, 5)]
        recall, damage = zip(*stated, strict=True)
        found = board[board["defence"] == defence]
        assert list(recall) == found["recall"].round().tolist()
        assert damage == pytest.approx(found["abs_d_final_norm"].tolist(), rel=0.05)


def test_the_table_of_detection_has_the_shipped_delays():
    contents = shipped.store("detection")
    runs = recovery_runs(contents.results).dropna(subset="fault.probability")
    delays = localization(runs, contents.incidents(runs["run_id"]))
    delays = delays.pivot(index="recovery.cross_check", columns="fault.probability", values="delay")
    rows = table_after("recovery.md", "`recovery.cross_check` | Passes added")
    assert [[float(cell.replace("Not found", "inf")) for cell in row[2:]] for row in rows] == delays.to_numpy().tolist()
