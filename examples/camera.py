"""Follow a catalogue's objects with a camera, and print each as it comes into view.

embedx index catalog.db photos/
python camera.py catalog.db 0      # a camera's number, a video file, or a GStreamer pipeline
"""

import sys

import cv2

import sdk

if len(sys.argv) != 3:
    sys.exit(__doc__)
store, source = sys.argv[1:]
camera = cv2.VideoCapture(int(source)) if source.isdigit() else cv2.VideoCapture(source)
if not camera.isOpened():
    sys.exit(f"OpenCV cannot open {source}")

try:
    with sdk.Retriever(store, channels="bgr", read_only=True) as catalog:
        tracker, in_view = catalog.tracker(), set[int | None]()
        while (frame := camera.read()[1]) is not None:
            hits = tracker.update(frame)
            for hit in hits:
                if hit.track not in in_view:
                    print(f"track {hit.track}: {hit.id} at {hit.box}")
            in_view = {hit.track for hit in hits}
except sdk.Error as error:  # its message has the remedy
    sys.exit(str(error))
finally:
    camera.release()
