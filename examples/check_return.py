"""Is the thing that came back the one that was sent?

python check_return.py sent.jpg returned.jpg
"""

import sys

import sdk

if len(sys.argv) != 3:
    sys.exit(__doc__)
sent, returned = sys.argv[1:]

try:
    with sdk.Verifier() as verifier:
        verdict = verifier.verify(sent, returned)
except sdk.Error as error:  # its message has the remedy
    sys.exit(str(error))
print("the same" if verdict.same else "not the same", f"(probability {verdict.probability:.2f})")
