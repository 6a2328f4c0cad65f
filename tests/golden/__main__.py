"""`python -m tests.golden` rewrites the golden shaders. It needs `spirv-dis`."""

from tests.golden.shaders import FILES, FOLDER, render

texts = {file: render(file) for file in FILES}
for stale in FOLDER.iterdir():
    stale.unlink()
for file, text in texts.items():
    (FOLDER / file).write_text(text, "utf-8", newline="\n")
print(f"wrote {len(texts)} shaders in {FOLDER}")
