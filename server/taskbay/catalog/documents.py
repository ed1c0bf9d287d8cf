"""The text of an office document or PDF.

A few kilobytes of any of these formats can ask for gigabytes or hours, so `previews` runs this as a child
process. It imports nothing of the server's, to start quickly.
"""

import io
import sys
from collections.abc import Iterable, Iterator
from itertools import islice

from taskbay_tools import child

MAX_CHARS = 500_000
MAX_ROWS = 1_000
MAX_COLUMNS = 64
MAX_CELL_CHARS = 500
MAX_MEMORY_MB = 1024


def table(rows: Iterable[Iterable[object]], max_rows: int = MAX_ROWS) -> Iterator[str]:
    """One line per row that is not empty, under its number from 1. A bar in a cell is escaped."""
    for number, row in enumerate(rows, 1):
        cells = [_cell(value) for value in row]
        while cells and not cells[-1]:
            cells.pop()
        if not cells:
            continue
        if number > max_rows:
            yield f"[rows from {number} on are not shown]"
            return
        if len(cells) > MAX_COLUMNS:
            cells[MAX_COLUMNS:] = [f"[{len(cells) - MAX_COLUMNS} more columns]"]
        yield f"{number}: {' | '.join(cells)}"


def _cell(value: object) -> str:
    text = "" if value is None else " ".join(str(value).split()).replace("|", r"\|")
    return text if len(text) <= MAX_CELL_CHARS else f"{text[:MAX_CELL_CHARS]}[cut]"


def _workbook(data: bytes) -> Iterator[str]:
    import openpyxl

    values, formulas = (
        openpyxl.load_workbook(io.BytesIO(data), read_only=True, data_only=cached) for cached in (True, False)
    )
    for sheet, source in zip(values.worksheets, formulas.worksheets, strict=True):
        yield f"## Sheet: {sheet.title}"
        # Some writers declare every sheet to be one cell large.
        sheet.reset_dimensions()
        source.reset_dimensions()
        # A workbook written by a script has formulas that were never computed.
        yield from table(
            (formula if value is None else value for value, formula in zip(*rows, strict=True))
            for rows in zip(sheet.values, source.values, strict=True)
        )


def _word(data: bytes) -> Iterator[str]:
    import docx
    from docx.table import Table

    for block in docx.Document(io.BytesIO(data)).iter_inner_content():
        if isinstance(block, Table):
            yield from table((cell.text for cell in row.cells) for row in block.rows)
        elif block.text.strip():
            style = (block.style and block.style.name) or ""
            yield f"## {block.text}" if style.startswith(("Heading", "Title")) else block.text


def _slides(data: bytes) -> Iterator[str]:
    import pptx

    for number, slide in enumerate(pptx.Presentation(io.BytesIO(data)).slides, 1):
        yield f"## Slide {number}"
        yield from _shapes(slide.shapes)
        if slide.has_notes_slide and (notes := slide.notes_slide.notes_text_frame) and notes.text:
            yield f"Notes: {notes.text}"


def _shapes(shapes: Iterable[object]) -> Iterator[str]:
    from pptx.shapes.autoshape import Shape
    from pptx.shapes.graphfrm import GraphicFrame
    from pptx.shapes.group import GroupShape

    for shape in shapes:
        if isinstance(shape, GroupShape):
            yield from _shapes(shape.shapes)
        elif isinstance(shape, GraphicFrame) and shape.has_table:
            yield from table((cell.text for cell in row.cells) for row in shape.table.rows)
        elif isinstance(shape, Shape) and shape.text.strip():
            yield shape.text.replace("\v", "\n")


def _pdf(data: bytes) -> Iterator[str]:
    import pypdf

    pages = pypdf.PdfReader(io.BytesIO(data)).pages
    for number, page in enumerate(pages, 1):
        yield f"## Page {number} of {len(pages)}"
        yield page.extract_text().strip() or "[no text on this page]"


# By suffix: the library, and the reader that needs it.
READERS = {
    ".xlsx": ("openpyxl", _workbook),
    ".xlsm": ("openpyxl", _workbook),
    ".docx": ("docx", _word),
    ".pptx": ("pptx", _slides),
    ".pdf": ("pypdf", _pdf),
}


def text(suffix: str, data: bytes) -> str:
    characters = (character for line in READERS[suffix][1](data) for character in f"{line}\n")
    shown = "".join(islice(characters, MAX_CHARS))
    return shown + (f"\n[the preview ends at {MAX_CHARS:,} characters]\n" if next(characters, "") else "")


def _reply(request: tuple[str, bytes]) -> dict[str, str]:
    try:
        return {"text": text(*request).encode(errors="replace").decode()}  # A PDF may give lone surrogates.
    except MemoryError:
        return {"error": f"it unpacks to over {MAX_MEMORY_MB:,} MB"}
    except Exception as error:
        return {"error": f"it is damaged, encrypted or of another format ({type(error).__name__})"}


if __name__ == "__main__":
    # openpyxl imports numpy if it can, which is slow and of no use in reading.
    sys.modules["numpy"] = None  # type: ignore[assignment]
    child.serve(_reply, MAX_MEMORY_MB)
