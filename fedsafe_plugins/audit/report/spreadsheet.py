"""The per-client table as CSV."""

import csv
from pathlib import Path

from fedsafe_hooks import FedSafeError
from fedsafe_plugins.audit.report.summary import ClientTotals, Summary
from fedsafe_plugins.audit.text import visible

# Text in a later column would escape its quotes where a spreadsheet splits at semicolons.
COLUMNS = [name for name in ClientTotals.__annotations__ if not name.endswith("_reasons")]


def write_csv(summary: Summary, path: Path) -> None:
    """Every id follows an apostrophe, so that none is taken for a formula, number or date."""
    try:
        # Without the byte-order mark, Excel guesses the encoding.
        with path.open("w", encoding="utf-8-sig", newline="") as file:
            writer = csv.DictWriter(
                file, COLUMNS, extrasaction="ignore", quoting=csv.QUOTE_NONNUMERIC
            )
            writer.writeheader()
            writer.writerows(
                {**client, "id": f"'{visible(client['id'])}"} for client in summary.clients
            )
    except OSError as error:
        raise FedSafeError(
            f"Can't write {path}: {error.strerror}. Give --csv another file."
        ) from error
