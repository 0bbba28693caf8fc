import io
import shutil
import tarfile

import pandas as pd
import pytest

from trainsdc.analysis import StoreError, load_events, load_results, load_steps
from trainsdc.analysis.store import archives
from trainsdc.analysis.store.records import read_document, write_document


@pytest.fixture
def archive(cli, filled, tmp_path):
    path = tmp_path / "shared" / "first.runs.tar.xz"
    assert cli("archive", filled, "-o", path).code == 0
    return path


def test_an_archive_gives_the_stores_tables_and_has_no_weights(archive, filled):
    for load in (load_results, load_steps):
        pd.testing.assert_frame_equal(load(archive), load(filled))
    samples = ["indices", "masks", "before", "after"]
    pd.testing.assert_frame_equal(load_events(archive).drop(columns=samples), load_events(filled).drop(columns=samples))
    with tarfile.open(archive) as opened:
        assert {name.rpartition(".")[2] for name in opened.getnames()} == {"json", "parquet"}


def test_a_folder_of_archives_is_one_store_that_nothing_is_written_into(
    archive, cli, run, filled, tmp_path, monkeypatch
):
    run("fault.seed=1")
    cli("archive", filled, "-o", archive.with_name("second.runs.tar.xz"))
    monkeypatch.chdir(tmp_path)
    assert len(load_results(archive.parent)) == 2 and cli("report", archive.parent).code == 0
    assert "shared" in (tmp_path / "report.html").read_text()
    for refused in (run(f"store={archive.parent}"), cli("merge", archive.parent, "--into", "new")):
        assert refused.code == 2 and "holds archives" in refused.err
    assert len(list(archive.parent.iterdir())) == 2


def test_archives_whose_baselines_disagree_are_not_read_together(archive, cli, filled, tmp_path):
    elsewhere = shutil.copytree(filled, tmp_path / "elsewhere")
    [path] = elsewhere.glob("baselines/*/record.json")
    record = read_document(path)
    record["envelope"]["e_max"] += 1
    write_document(path, record)
    cli("archive", elsewhere, "-o", archive.with_name("second.runs.tar.xz"))
    refused = cli("results", archive.parent)
    assert refused.code == 2 and "second.runs.tar.xz" in refused.err and "different numbers" in refused.err


def test_a_cut_archive_is_named(archive, cli):
    archive.write_bytes(archive.read_bytes()[:-900])
    outcome = cli("results", archive)
    assert outcome.code == 2 and f"{archive} is damaged" in outcome.err


def test_an_archive_cannot_write_outside_its_folder(tmp_path):
    with tarfile.open(path := tmp_path / "odd.runs.tar.xz", "w:xz") as odd:
        odd.addfile(tarfile.TarInfo("../escaped"), io.BytesIO())
    with pytest.raises(StoreError, match="outside the destination"):
        load_results(path)


def test_too_large_an_archive_and_a_wrong_name_are_refused(archive, cli, filled, monkeypatch):
    monkeypatch.setattr(archives, "MOST_BYTES", 100)
    assert "unpacks to over" in cli("results", archive).err
    assert "End it with .runs.tar.xz" in cli("archive", filled, "-o", "results.zip").err
