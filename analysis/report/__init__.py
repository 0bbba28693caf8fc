"""A store as one HTML page that needs nothing else."""

from importlib.resources import files
from pathlib import Path

import jinja2
from matplotlib.figure import Figure

from trainsdc.analysis.claims import claims_of, with_verdicts
from trainsdc.analysis.report.findings import opening
from trainsdc.analysis.report.parts import MAX_ROWS, Picture, Table
from trainsdc.analysis.report.sections import SECTIONS
from trainsdc.analysis.store.contents import Ids, StoreContents, StorePath
from trainsdc.analysis.store.loading import open_runs
from trainsdc.analysis.store.records import StoreError
from trainsdc.analysis.writing import check_writable, write_file


def write_report(store: StorePath, page: Path, export: Path | None = None) -> list[str]:
    """Returns the findings."""
    contents = StoreContents(store)
    if page.suffix.lower() not in (".html", ".htm"):
        raise StoreError(f"-o {page} is not a page's name. End it with .html.")
    check_writable(page)
    sections = {name: build(contents) for name, build in SECTIONS.items()}
    if not any(section.parts for section in sections.values()):
        raise StoreError(f"{store} holds nothing to report yet. Try: trainsdc run -m experiment=demo store={store}")
    claims = claims_of(contents)
    tested = with_verdicts(claims)
    sentences, picture = opening(contents.results, sections, tested)
    shown = claims[claims["number"].isin(tested["number"])].merge(tested[["model", "bit_pool"]].drop_duplicates())
    template = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined).from_string(
        files(__name__).joinpath("page.html").read_text(encoding="utf-8")
    )
    text = template.render(
        store=contents.name,
        findings=sentences,
        claims=[rows.to_dict("records") for _, rows in shown.groupby("number")],
        opening=picture,
        sections={name: section for name, section in sections.items() if section.parts},
        absent=[section for section in sections.values() if not section.parts and section.command],
        max_rows=MAX_ROWS,
    )
    write_file(page, text)
    if export:
        Table("", claims).export(export / "claims")
        for name, section in sections.items():
            for number, part in section.numbered():
                part.export(export / f"{name}-{number}")
    return sentences


def figures(store: StorePath, section: str, run_ids: Ids = None) -> list[Figure]:
    """Returns the matplotlib figures of one section of the report, such as `modules` or `ranking`."""
    if section not in SECTIONS:
        raise StoreError(f"There is no section {section}. Choose from: {', '.join(SECTIONS)}.")
    return [part.figure for part in SECTIONS[section](open_runs(store, run_ids)).parts if isinstance(part, Picture)]
