"""The table and the photographs of the stored runs. Their values must never change."""

import random

from PIL import Image

CLASSES = ("high", "low", "middle")


def write_table(path):
    draw = random.Random(1).random
    lines = ["width,height,weight,grade"]
    for row in range(150):
        kind = row % 3
        sizes = (kind + 1.6 * draw(), 10 * (kind % 2) + 14 * draw(), 100 * draw())
        lines.append(",".join([*(f"{size:.3f}" for size in sizes), CLASSES[kind]]))
    path.write_text("\n".join(lines) + "\n")
    return path


def write_photographs(folder):
    """Noisy 8×8 pictures, a little brighter in their class's channel."""
    draw = random.Random(2).random
    for kind, name in enumerate(CLASSES):
        (folder / name).mkdir(parents=True)
        for number in range(30):
            pixels = bytes(int(200 * draw()) + 30 * (at % 3 == kind) for at in range(192))
            Image.frombytes("RGB", (8, 8), pixels).save(folder / name / f"{number:02}.png")
    return folder


def write_claims(path):
    """A table with a date, an amount, a category and gaps."""
    draw = random.Random(3).random
    lines = ["filed,amount,region,age,fraud"]
    for row in range(150):
        fraud = row % 5 == 0
        age = "" if draw() < 0.1 else 20 + int(50 * draw())
        amount = 1000 + 2000 * draw() + 2500 * fraud
        cells = (f"2024-03-{1 + row % 28:02}", f'"${amount:,.2f}"', CLASSES[int(3 * draw())], age)
        lines.append(",".join([*map(str, cells), "yes" if fraud else "no"]))
    path.write_text("\n".join(lines) + "\n")
    return path
