"""The Markdown of the suite's reports."""


def format_ratio(value):
    return f"{value:.2f}×" if value else ""


def format_table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(cell or "" for cell in line) + " |" for line in lines)
