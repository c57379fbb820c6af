"""Each kind of result, with the ways in which it can be written."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from trainpace.model.comparison import Report
from trainpace.model.errors import TrainpaceError
from trainpace.model.history import AnnotationList, Bisection, Changes
from trainpace.model.outcomes import (
    Calibration,
    Clusters,
    Imported,
    Listing,
    Measurement,
    Published,
    Scaling,
    Synced,
)
from trainpace.model.secrets import redact
from trainpace.report import documents, history, listings, runs
from trainpace.report import runs as scaling
from trainpace.report.comparison import comparison_page
from trainpace.report.documents import Document
from trainpace.report.markdown import markdown
from trainpace.report.page import Page, count
from trainpace.report.terminal import terminal_lines


class _Writers(NamedTuple):
    page: Callable[[Any], Page]  # for the terminal, Markdown and HTML
    document: Callable[[Any], Document]
    csv: Callable[[Any], Iterator[str]]
    junit: Callable[[Any], Iterator[str]] | None = None


_WRITERS: dict[type, _Writers] = {
    Report: _Writers(
        comparison_page, documents.report_document, documents.report_csv, documents.report_junit
    ),
    Measurement: _Writers(
        runs.measurement_page,
        documents.measurement_document,
        documents.measurement_csv,
        documents.measurement_junit,
    ),
    Scaling: _Writers(
        scaling.scaling_page, scaling.scaling_document, scaling.scaling_csv, scaling.scaling_junit
    ),
    Calibration: _Writers(runs.calibration_page, runs.calibration_document, runs.calibration_csv),
    list: _Writers(history.points_page, history.points_document, history.points_csv),
    Changes: _Writers(history.changes_page, history.changes_document, history.changes_csv),
    Bisection: _Writers(history.bisect_page, history.bisect_document, history.bisect_csv),
    AnnotationList: _Writers(
        history.annotations_page, history.annotations_document, history.annotations_csv
    ),
    Listing: _Writers(listings.cases_page, listings.cases_document, listings.cases_csv),
    Imported: _Writers(listings.import_page, listings.import_document, listings.import_csv),
    Synced: _Writers(listings.sync_page, listings.sync_document, listings.sync_csv),
    Clusters: _Writers(listings.clusters_page, listings.clusters_document, listings.clusters_csv),
    Published: _Writers(listings.publish_page, listings.publish_document, listings.publish_csv),
}


@dataclass(frozen=True)
class Rendering:
    """A result without its secrets, ready to be written in any format. `render` makes one."""

    result: object
    writers: _Writers
    verbose: bool

    def page(self) -> Page:
        page = self.writers.page(self.result)
        if self.verbose or not page.method_notes:
            return replace(page, notes=[*page.notes, *page.method_notes])
        hint = f"--verbose adds {count(len(page.method_notes), 'note')} on how this was measured"
        return replace(page, facts=[*page.facts, ("method", hint)])

    def document(self) -> Document:
        return self.writers.document(self.result)

    def text(self, format_name: str) -> Iterator[str]:
        match format_name:
            case "terminal":
                return (line.plain + "\n" for line in terminal_lines(self.page()))
            case "markdown":
                return markdown(self.page())
            case "json":
                return documents.json_text(self.document())
            case "csv":
                return self.writers.csv(self.result)
            case "html":
                from trainpace.report import charts, html  # Jinja is slow to load

                return html.html([html.Section(self.page(), charts.galleries(self.result))])
            case "junit" if self.writers.junit:
                return self.writers.junit(self.result)
        raise TrainpaceError(f"this command has no {format_name} format")


def render(result: object, strict: bool = False, verbose: bool = False) -> Rendering:
    """Any command's result; that of `history` is a list of points. The flags are the command's."""
    if isinstance(result, Report):
        result = result.under(strict)
    return Rendering(redact(result), _WRITERS[type(result)], verbose)
