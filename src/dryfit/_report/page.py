"""A document as one HTML file that needs no network, or as a fragment for a notebook."""

from dryfit._report.charts import draw
from dryfit._report.document import Document


def to_html(document: Document, *, is_fragment: bool = False) -> str:
    import jinja2

    environment = jinja2.Environment(loader=jinja2.PackageLoader(__package__, ""), autoescape=True, trim_blocks=True)
    return environment.get_template("page.html.jinja").render(document=document, svg=_svg, is_fragment=is_fragment)


def _svg(document: Document) -> str:
    text = draw(document, "svg", for_page=True).decode()
    return text[text.find("<svg") :]
