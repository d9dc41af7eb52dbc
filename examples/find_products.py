"""Index a catalogue, then search it by a phone photo and by words.

python find_products.py photos/ query.jpg "a motorcycle"

A product's photos share a subfolder, whose name is its SKU. A photo outside one is a product too.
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
        for failure in report.failed:
            print("left out", failure)
        products.prune(folder)
        for item in products.items():
            if "sku" not in item.metadata and item.path:
                path = Path(item.path)
                sku = path.stem if path.parent == Path(folder).absolute() else path.parent.name
                products.update(item.id, {"sku": sku, "stock": 1})
        in_stock = {"stock": {"gt": 0}}
        print(f"{report.added} added, {report.moved} moved, {products.count(in_stock)} in stock")

        found = products.find_all(photo)
        for hit in found:
            print(f"in the photo: {hit.metadata['sku']}, at {hit.box}")
            others = in_stock | {"sku": {"ne": hit.metadata["sku"]}}
            for other in products.similar(hit.id, 2, where=others, group_by="sku"):
                print(f"  like it: {other.metadata['sku']}")
        if not found:
            print("nothing from the catalogue is in the photo")

        for hit in products.search_text(words, k=1, where=in_stock, group_by="sku"):
            print(f"best for {words!r}: {hit.metadata['sku']}")
except sdk.Error as error:  # its message has the remedy
    sys.exit(str(error))
