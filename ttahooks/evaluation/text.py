"""Users' text in tables, files and plots, where it must stay text."""

import re


def escape_cell(cell: str, style: str = "simple") -> str:
    """On one line, and with nothing that Markdown would act on. `tabulate` escapes HTML and LaTeX itself."""
    cell = " ".join(cell.encode(errors="backslashreplace").decode().splitlines())  # File names need not be UTF-8.
    return re.sub(r"([\\|*`<\[&~$]|\b_|_\b)", r"\\\1", cell) if style in ("pipe", "github") else cell


def escape_csv_formula(cell: object) -> object:
    """Put an apostrophe before text that a spreadsheet would run."""
    return f"'{cell}" if isinstance(cell, str) and cell.lstrip(" ").startswith(tuple("=+-@\t\r\n")) else cell
