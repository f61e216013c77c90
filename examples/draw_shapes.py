"""Teach SmolVLM-256M to describe drawn shapes in a fixed form. It takes a few minutes on a CPU.

python examples/draw_shapes.py runs/shapes
"""

import json
import random
import subprocess
import sys
from pathlib import Path

from PIL import Image, ImageDraw
from transformers import AutoModelForImageTextToText, AutoProcessor

MODEL, QUESTION = "HuggingFaceTB/SmolVLM-256M-Instruct", "What is drawn here?"
COLOURS, SIDES = ("red", "green", "blue", "orange"), {"triangle": 3, "square": 4, "circle": 90}


def draw(colour, shape, path):
    image, circle = Image.new("RGB", (128, 128), "white"), (*random.choices(range(50, 78), k=2), random.randint(30, 48))
    ImageDraw.Draw(image).regular_polygon(circle, SIDES[shape], fill=colour)
    image.save(path)


def datastream(*arguments):
    subprocess.run([sys.executable, "-m", "datastream", *map(str, arguments)], check=True)


folder = Path(sys.argv[1])
folder.mkdir(parents=True)
random.seed(0)
with (folder / "shapes.jsonl").open("w") as file:
    for number in range(24):
        colour, shape = random.choice(COLOURS), random.choice(list(SIDES))
        draw(colour, shape, folder / f"{number}.png")
        messages = [
            {"role": "user", "content": f"<image>{QUESTION}"},
            {"role": "assistant", "content": f"colour={colour} shape={shape}"},
        ]
        print(json.dumps({"messages": messages, "images": [f"{number}.png"]}), file=file)

# By default SmolVLM scales each image up to 17 tiles. One is enough here, and the saved model keeps that size.
datastream("convert", folder / "shapes.jsonl", "--tokenizer", MODEL, "--max-image-size", 512, "--out", folder / "data")
options = "--batch-size", 4, "--lr", 1e-4, "--freeze-vision"
datastream("train", folder / "data", "--model", MODEL, "--out", folder / "run", *options)

# The result is a plain transformers model. Show it a picture that it has not seen.
trained = folder / "run" / "model"
model, processor = AutoModelForImageTextToText.from_pretrained(trained), AutoProcessor.from_pretrained(trained)
draw("blue", "triangle", folder / "new.png")
question = [{"type": "image", "image": Image.open(folder / "new.png")}, {"type": "text", "text": QUESTION}]
inputs = processor.apply_chat_template(
    [{"role": "user", "content": question}],
    add_generation_prompt=True,
    tokenize=True,
    return_dict=True,
    return_tensors="pt",
)
answer = model.generate(**inputs, max_new_tokens=20)[0, inputs["input_ids"].shape[1] :]
print("A blue triangle:", processor.decode(answer, skip_special_tokens=True).strip())
