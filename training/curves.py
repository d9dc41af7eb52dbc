"""Loss and validation curves, as a picture."""

from __future__ import annotations

import io

from matplotlib.figure import Figure


def plot_curves(losses: list[dict[str, float]], validations: list[dict[str, float]]) -> bytes:
    figure = Figure(figsize=(10, 4), layout="constrained")
    panels = [("training loss", losses, ""), ("validation", validations, "o")]
    for axes, (title, records, marker) in zip(figure.subplots(1, 2), panels, strict=True):
        axes.set(title=title, xlabel="step")
        if not records:
            continue
        steps = [record["step"] for record in records]
        for name in records[0]:
            if name != "step":
                axes.plot(steps, [record[name] for record in records], marker=marker, label=name)
        axes.legend()
    picture = io.BytesIO()
    figure.savefig(picture, format="png")
    return picture.getvalue()
