"""Reading a CSV file as people and spreadsheets save it."""

import csv
import io
from collections.abc import Callable, Iterator

from fedsafe_hooks import ConfigError


def table_records(
    text: str, is_header: Callable[[set[str]], bool], wanted: str
) -> Iterator[tuple[str, dict[str, str]]]:
    """Yield each row with its place, by lower-case column name.

    The header tells the delimiter, and ends any title. `wanted` words `is_header`.
    """
    lines = io.StringIO(text)
    for above, line in enumerate(lines, 1):
        for delimiter in ",;\t|":
            header = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            names = [name.strip().lower() for name in header]
            if not is_header(set(names)):
                continue
            if twice := {name for name in names if name and names.count(name) > 1}:
                raise ConfigError(f"it has two columns named {min(twice)!r}. Keep one.")
            rows = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
            for row in rows:
                place = f"line {above + rows.line_num}"
                if "".join(row[len(names) :]).strip():
                    raise ConfigError(
                        f"{place} has more cells than the header. Put text that holds "
                        f"{delimiter!r} in double quotes."
                    )
                if "".join(row).strip() and row != header:
                    yield place, dict(zip(names, row, strict=False))
            return
    raise ConfigError(f"no CSV header in it names {wanted}.")
