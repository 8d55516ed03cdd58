"""Builds the report for several files."""

from dryfit._commands.show.result_kinds import Files
from dryfit._report.document import Document
from dryfit._report.views import document_of, view_of


@view_of(Files)
def files_document(files: Files) -> Document:
    sections = [document_of(file.result) for file in files.files]
    records = []
    for file, section in zip(files.files, sections, strict=True):
        records += [{"file": file.path} | record for record in section.records]
        if file.path not in section.title:
            section.title = f"{file.path}: {section.title}"
    return Document(f"{len(sections)} files", warnings=files.warnings, sections=sections, records=records)
