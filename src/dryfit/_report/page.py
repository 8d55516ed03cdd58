"""Renders a document as one HTML file that needs no network, or as a fragment for a notebook."""

from dryfit._base.printable import printable
from dryfit._report.charts import draw_for_page
from dryfit._report.document import Document, Table

_PHONE_CHARACTERS = 38  # what fits across the narrowest phone


def to_html(document: Document, *, is_fragment: bool = False) -> str:
    import jinja2

    loader = jinja2.PackageLoader(__package__, "")
    environment = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True, finalize=_shown)
    template = environment.get_template("page.html.jinja")
    return template.render(document=document, svg=draw_for_page, is_wide=_is_wide, is_fragment=is_fragment)


def _shown(value: object) -> object:
    """Escape control characters in a value that the template prints. Rendered markup passes unchanged."""
    return printable(value) if isinstance(value, str) and not hasattr(value, "__html__") else value


def _is_wide(table: Table) -> bool:
    """Return whether the table is too wide for a phone, which then shows each row as a block."""
    widths = [max(map(len, column)) + 1 for column in zip(table.columns, *table.rows, strict=False)]
    return len(widths) > 2 and sum(widths) > _PHONE_CHARACTERS
