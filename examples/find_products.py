"""Index a catalogue, then search it by a phone photo and by words.

python find_products.py photos/ query.jpg "a motorcycle"
"""

import sys
from pathlib import Path

import sdk

if len(sys.argv) != 4:
    sys.exit(__doc__)
folder, photo, words = sys.argv[1:]

try:
    with sdk.Retriever("products.db", text=True) as products:
        report = products.add(folder)  # a second run reads only what has changed
        print(f"{report.added} added, {report.skipped} unchanged")
        for failure in report.failed:
            print("left out", failure)

        found = [hit for hit in products.search(photo) if hit.verified]
        for hit in found:
            print(f"in the photo: {Path(hit.id).name}, at {hit.outline}")
        if not found:
            print("nothing from the catalogue is in the photo")

        for hit in products.search_text(words, k=1):
            print(f"best for {words!r}: {Path(hit.id).name}")
except sdk.Error as error:  # its message has the remedy
    sys.exit(str(error))
