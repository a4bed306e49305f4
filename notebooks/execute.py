"""Runs each notebook in place, and shrinks its pictures."""

import base64
import io
import tempfile
from pathlib import Path

import nbclient
import nbformat
from PIL import Image


def shrink(notebook):
    for cell in notebook.cells:
        for data in (output.get("data", {}) for output in cell.get("outputs", ())):
            if "image/png" in data:
                picture = Image.open(io.BytesIO(base64.b64decode(data["image/png"])))
                picture.thumbnail((1000, 1000))
                picture.convert("RGB").quantize(64).save(file := io.BytesIO(), "PNG", optimize=True)
                data["image/png"] = base64.b64encode(file.getvalue()).decode()


if __name__ == "__main__":
    for path in sorted(Path(__file__).parent.glob("*.ipynb")):
        notebook = nbformat.read(path, as_version=4)
        with tempfile.TemporaryDirectory() as folder:
            nbclient.execute(notebook, cwd=folder, timeout=300, record_timing=False)
        shrink(notebook)
        nbformat.write(notebook, path)
