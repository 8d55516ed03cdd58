"""A document as one HTML file that needs no network."""

from dryfit._report.charts import draw
from dryfit._report.document import Document


def to_html(document: Document) -> str:
    import jinja2

    environment = jinja2.Environment(loader=jinja2.PackageLoader(__package__, ""), autoescape=True, trim_blocks=True)
    svg = draw(document, "svg", for_page=True).decode() if document.chart else ""
    return environment.get_template("page.html.jinja").render(document=document, chart=svg[svg.find("<svg") :])
