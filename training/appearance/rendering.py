"""Pictures of a design: a catalogue's, a snapshot in a shop, and another view of a scene."""

from __future__ import annotations

import cv2
import numpy as np

_CORNERS = np.array([[0, 0], [1, 0], [1, 1], [0, 1]], np.float32)


def catalogue(face: np.ndarray, side: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """The artwork itself, or a packshot on white."""
    longest = int(rng.choice([200, 260, 400, 520]))
    if rng.random() < 0.35:
        scale = max(longest, 300) / max(face.shape)
        return cv2.resize(face, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA)
    sheet = np.full((520, 520, 3), 255, np.uint8)
    yaw = rng.choice([0, 0.35, 0.35, -0.3]) + rng.normal(0, 0.03)
    _draw_box(sheet, face, side, np.array([0.05, yaw, 0]), 0.93, np.zeros(2), distance=8)
    return _compress(cv2.resize(sheet, (longest, longest), interpolation=cv2.INTER_AREA), rng)


def snapshot(
    face: np.ndarray, side: np.ndarray, behind: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """A box held before `behind`: turned, bent, perhaps behind fingers, in poor light."""
    size = (520, 520) if rng.random() < 0.5 else (640, 480)
    view = _move(cv2.resize(behind, size), rng, zoom=rng.uniform(1, 1.4), turn=0.15)
    roll = rng.normal(0, 0.25) + np.pi / 2 * rng.choice(4, p=[0.76, 0.08, 0.08, 0.08])
    angles = np.array([rng.normal(0, 0.3), rng.normal(0, 0.4), roll]).clip(
        -np.array([0.8, 0.95, 9]), [0.8, 0.95, 9]
    )
    face = _bend(_printed(face, rng), rng, 0.015 * rng.random())
    outline = _draw_box(
        view, face, side, angles, rng.uniform(0.45, 1.05), rng.normal(0, 0.07, 2), distance=2.2
    )
    if rng.random() < 0.65:
        _draw_hand(view, outline, rng)
    scale = rng.choice([0.67, 0.67, 1])
    return relight(cv2.resize(view, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA), rng)


def scene_view(scene: np.ndarray, other: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """From another place or day: parallax, things in front, another background and other light."""
    change = rng.random()
    view = _bend(scene, rng, 0.05 * change)
    if rng.random() < 0.6:  # a solid object: only a part of it moves with the fitted plane
        height, width = scene.shape[:2]
        near = cv2.resize(
            rng.random((4, 4), np.float32), (width, height), interpolation=cv2.INTER_CUBIC
        )
        rest = (
            cv2.resize(other, (width, height))
            if rng.random() < 0.3
            else _move(view, rng, 1, 0.3 * change)
        )
        radius = np.hypot(*np.meshgrid(np.linspace(-1, 1, width), np.linspace(-1, 1, height)))
        view = np.where((radius + 0.6 * near < rng.uniform(0.9, 1.5))[..., None], view, rest)
    zoom = np.exp(rng.normal(0, 0.45) * (0.3 + change)).clip(0.28, 3)
    turn = np.pi if rng.random() < 0.15 else 0.15
    view = _move(view, rng, float(zoom), turn, tilt=0.22 * change, around=other)
    if rng.random() < 0.12:
        view = np.repeat(cv2.cvtColor(view, cv2.COLOR_RGB2GRAY)[..., None], 3, axis=2)
    return relight(view, rng, 0.4 + change)


def near_copy(picture: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """The same file saved again, or the next photo from the same spot."""
    scale = rng.uniform(0.65, 1)
    if rng.random() < 0.5:
        picture = _move(
            _bend(picture, rng, 0.012 * rng.random()), rng, rng.uniform(1, 1.15), 0.05, 0.01
        )
    picture = cv2.resize(picture, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA)
    return relight(picture, rng, rng.choice([0, 0, 0.4, 1]))


def monochrome(picture: np.ndarray) -> np.ndarray:
    return cv2.cvtColor(cv2.cvtColor(picture, cv2.COLOR_RGB2GRAY), cv2.COLOR_GRAY2RGB)


def texture(rng: np.random.Generator) -> np.ndarray:
    """A surface such as gravel or cloth: tinted noise of one grain."""
    noise = cv2.GaussianBlur(rng.normal(size=(480, 640)), (0, 0), rng.uniform(1.5, 6))
    shades = rng.uniform(90, 160) + noise / noise.std() * rng.uniform(20, 55)
    tint = np.exp(rng.normal(0, 0.15, 3) * rng.integers(2))
    return (shades[..., None] * tint).clip(0, 255).astype(np.uint8)


def shelf(faces: list[np.ndarray], photo: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Rows of other products before a photo."""
    sheet, height = cv2.resize(photo, (640, 640)), int(rng.integers(110, 260))
    for top in range(int(rng.integers(40)), 640 - height, height + 35):
        face = faces[rng.integers(len(faces))]
        width = min(height * face.shape[1] // face.shape[0], 300)
        for left in range(int(rng.integers(60)), 640 - width, width + 6):
            sheet[top : top + height, left : left + width] = (
                cv2.resize(face, (width, height), interpolation=cv2.INTER_AREA) * 0.7
            )
    return sheet


def relight(view: np.ndarray, rng: np.random.Generator, strength: float = 1.0) -> np.ndarray:
    """Shade, a coloured illuminant, glare, a camera's tone curve, blur and noise."""
    size = view.shape[1], view.shape[0]

    def field(values: np.ndarray) -> np.ndarray:
        return cv2.resize(values.astype(np.float32), size, interpolation=cv2.INTER_CUBIC)[..., None]

    warmth = rng.normal(0.06, 0.2) * strength
    illuminant = np.exp(warmth * np.array([0.7, 0, -1.2]) + rng.normal(0, 0.035, 3) * strength)
    x = view.astype(np.float32) / 255
    grey = x.mean(axis=2, keepdims=True)
    x = grey + (x - grey) * np.float32(np.exp(rng.normal(-0.05, 0.22) * strength))
    x += field(rng.random((7, 7)) ** 16) * np.float32(rng.random() ** 2 * strength)
    if rng.random() < 0.15 * strength:  # a lamp's streaks on plastic film, and their veil
        streaks = (
            rng.random((40, 5)) ** 6
            * np.exp(-(((np.arange(40) - rng.uniform(10, 30)) / 3) ** 2))[:, None]
        )
        x += field(streaks if rng.random() < 0.5 else streaks.T) * np.float32(rng.uniform(0.5, 2))
        x += np.float32(rng.uniform(0, 0.2))
    exposure = rng.choice([-0.25, -0.25, -0.7, 0.45])
    x *= field(np.exp(rng.normal(exposure, 0.22, (4, 4)) * strength)) * illuminant.astype(
        np.float32
    )
    x = x.clip(1e-4, 1) ** np.float32(np.exp(rng.normal(0.05, 0.25) * strength))
    x = cv2.GaussianBlur(x, (0, 0), 0.3 + rng.exponential(0.55) * strength).astype(np.float32)
    x += rng.standard_normal((*x.shape[:2], 1), np.float32) * np.float32(0.02 * rng.random())
    return _compress((x.clip(0, 1) * 255).astype(np.uint8), rng)


def _printed(face: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Inks are never quite the artwork's colours, film shines, and a shop may add a sticker."""
    face = cv2.transform(face, np.eye(3) + rng.normal(0, 0.05, (3, 3)) @ (np.eye(3) - 1 / 3) * 2)
    if rng.random() < 0.3:  # wrinkled film reflects a lamp in fine streaks, under a veil
        size, along = face.shape[1::-1], np.linspace(0, 1, 90)[:, None]
        band = np.exp(-(((along - rng.uniform(0.2, 0.8)) / rng.uniform(0.04, 0.16)) ** 2))
        streaks = (band * (0.3 + 2 * rng.random((90, 7)) ** 4) * rng.random(7)).astype(np.float32)
        spread = cv2.resize(
            streaks if rng.random() < 0.6 else streaks.T, size, interpolation=cv2.INTER_CUBIC
        )
        glare = (
            _bend(spread, rng, 0.04)[..., None] * rng.uniform(0.7, 2) + rng.uniform(0, 0.25)
        ).clip(0, 1)
        face = (face + (rng.uniform(215, 255, 3) - face) * glare).astype(np.uint8)
    if rng.random() < 0.15:
        x, y = (rng.random(2) * 0.85 * face.shape[1::-1]).astype(int)
        face[y : y + len(face) // 14, x : x + face.shape[1] // 5] = rng.integers(150, 256, 3)
    return face


def _compress(view: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    jpeg = cv2.imencode(".jpg", view, [cv2.IMWRITE_JPEG_QUALITY, int(rng.integers(55, 95))])[1]
    return np.asarray(cv2.imdecode(jpeg, cv2.IMREAD_COLOR))


def _paste(view: np.ndarray, picture: np.ndarray, quad: np.ndarray) -> None:
    if (scale := 1.3 * np.sqrt(cv2.contourArea(quad) / picture[..., 0].size)) < 1:
        picture = cv2.resize(
            picture, None, fx=max(scale, 0.1), fy=max(scale, 0.1), interpolation=cv2.INTER_AREA
        )
    warp = cv2.getPerspectiveTransform(_CORNERS * np.array(picture.shape[1::-1], np.float32), quad)
    cv2.warpPerspective(picture, warp, view.shape[1::-1], view, borderMode=cv2.BORDER_TRANSPARENT)


def _draw_box(
    view: np.ndarray,
    face: np.ndarray,
    side: np.ndarray,
    angles: np.ndarray,
    fill: float,
    shift: np.ndarray,
    distance: float,
) -> np.ndarray:
    """Returns the front's corners. `distance` is in heights of the box."""
    width = face.shape[1] / face.shape[0]
    depth = 0.35 if width < 0.62 else 0.08  # a carton, or a flat case
    front = np.column_stack([(_CORNERS - 0.5) * (width, 1), np.zeros(4)])
    points = np.vstack([front, front + np.array([0, 0, depth])])
    for axis, angle in enumerate(angles):
        points = points @ cv2.Rodrigues(np.eye(3)[axis] * angle)[0].T
    size = np.array(view.shape[1::-1])
    flat = points[:, :2] / (1 + points[:, 2:] / distance) * fill * size.min() + (0.5 + shift) * size
    flat = flat.astype(np.float32)
    sides = ([4, 0, 3, 7], side), ([1, 5, 6, 2], side[::-1]), ([4, 5, 1, 0], face[: len(face) // 6])
    for corners, picture in (*sides, ([0, 1, 2, 3], face)):
        if cv2.contourArea(flat[corners], oriented=True) > 50:
            _paste(
                view,
                picture if picture is face else (picture * 0.85).astype(np.uint8),
                flat[corners],
            )
    return flat[:4]


def _draw_hand(view: np.ndarray, outline: np.ndarray, rng: np.random.Generator) -> None:
    skin = np.array([225, 170, 135]) * rng.uniform(0.4, 1.05) * rng.uniform(0.95, 1.05, 3)
    first, second = outline[[0, 3]] if rng.random() < 0.6 else outline[[1, 2]]
    grip, middle = first + (second - first) * rng.uniform(0.4, 1), outline.mean(axis=0)
    length = np.linalg.norm(second - first)
    wrist = grip + (grip - middle) * 2 + (0, length / 2)
    tips = [
        grip + (middle - grip) * rng.uniform(0.1, 1.1) + rng.normal(0, length / 14, 2)
        for _ in range(rng.integers(1, 4))
    ]
    for start, end, width in [
        (wrist, grip + (grip - middle) * 0.5, 0.3),
        *((grip + (grip - middle) * 0.5, tip, rng.uniform(0.09, 0.16)) for tip in tips),
    ]:
        colour = (skin * rng.uniform(0.85, 1.05)).clip(0, 255).tolist()
        cv2.line(
            view,
            start.astype(int).tolist(),
            end.astype(int).tolist(),
            colour,
            max(2, int(width * length)),
            cv2.LINE_AA,
        )


def _bend(picture: np.ndarray, rng: np.random.Generator, amount: float) -> np.ndarray:
    height, width = picture.shape[:2]
    bends = rng.normal(0, amount * max(height, width), (4, 4, 2)).astype(np.float32)
    grid = np.stack(np.meshgrid(np.arange(width, dtype="f"), np.arange(height, dtype="f")), axis=-1)
    grid += cv2.resize(bends, (width, height), interpolation=cv2.INTER_CUBIC)
    return cv2.remap(
        picture, grid[..., 0], grid[..., 1], cv2.INTER_LINEAR, borderMode=cv2.BORDER_REFLECT
    )


def _move(
    picture: np.ndarray,
    rng: np.random.Generator,
    zoom: float,
    turn: float,
    tilt: float = 0.05,
    around: np.ndarray | None = None,
) -> np.ndarray:
    size, angle = np.array(picture.shape[1::-1]), rng.uniform(-turn, turn)
    rotation = np.array([[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]])
    corners = (_CORNERS - 0.5 + rng.uniform(-tilt, tilt, (4, 2))) * (
        np.exp(rng.normal(0, 2 * tilt)),
        1,
    )
    quad = (corners * size * zoom) @ rotation + (0.5 + rng.normal(0, tilt, 2)) * size
    view = picture.copy() if around is None else cv2.resize(around, picture.shape[1::-1])
    _paste(view, picture, quad.astype(np.float32))
    return view
