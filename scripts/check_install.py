"""Install cubepy as a user would, from a wheel and from a git URL, and run its main job outside the checkout.

python3 scripts/check_install.py [PYTHON ...]    with each of these interpreters, or with this one
"""

from __future__ import annotations

import os
import shutil
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
MAX_WHEEL_BYTES = 2_000_000
PIP = ("-m", "pip", "--quiet", "--disable-pip-version-check")
CLEAN = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "VK_INSTANCE_LAYERS")}


def run(*command: str | Path, folder: Path) -> None:
    subprocess.run(command, cwd=folder, env={**CLEAN, "CUBEPY_CACHE_DIR": str(folder / "cache")}, check=True)


def make_repository(folder: Path) -> list[str]:
    """The working tree as one commit. Returns the package's files."""
    shutil.copytree(ROOT / "cubepy", folder / "cubepy", ignore=shutil.ignore_patterns("__pycache__"))
    for name in (".gitignore", "LICENSE", "README.md", "pyproject.toml"):
        shutil.copy(ROOT / name, folder)
    git = ("git", "-c", "user.name=check", "-c", "user.email=check@localhost", "-c", "commit.gpgsign=false")
    for arguments in (("init", "--quiet"), ("add", "."), ("commit", "--quiet", "--message", "The working tree")):
        run(*git, *arguments, folder=folder)
    return [path.relative_to(folder).as_posix() for path in (folder / "cubepy").rglob("*") if path.is_file()]


def require_sound(wheel: Path, files: list[str]) -> None:
    """Pure Python, small, and with all of the package's files, such as `py.typed` and the players."""
    with zipfile.ZipFile(wheel) as archive:
        packed = {name for name in archive.namelist() if ".dist-info/" not in name}
    if odd := packed ^ {*files, "cubepy/py.typed"}:
        sys.exit(f"the wheel and the package differ in {', '.join(sorted(odd))}")
    if not wheel.name.endswith("-py3-none-any.whl") or wheel.stat().st_size >= MAX_WHEEL_BYTES:
        sys.exit(f"{wheel.name}, of {wheel.stat().st_size:,} bytes, must be pure and under {MAX_WHEEL_BYTES:,}")
    print(f"{wheel.name}: {len(packed)} files in {wheel.stat().st_size:,} bytes", flush=True)


def try_installing(python: str, source: str) -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        tools = folder / ("environment/Scripts" if os.name == "nt" else "environment/bin")
        run(python, "-m", "venv", "--without-pip", tools.parent, folder=folder)
        run(python, *PIP, "--python", tools.parent, "install", "--no-compile", source, folder=folder)
        run(tools / "python", shutil.copy(ROOT / "tests/main_job.py", folder), folder=folder)
        run(tools / "cubepy", "cache", "clear", folder=folder)


def main(pythons: list[str]) -> None:
    with tempfile.TemporaryDirectory() as name:
        repository = Path(name, "repository")
        files = make_repository(repository)
        run(sys.executable, *PIP, "wheel", "--no-deps", "--wheel-dir", name, ".", folder=repository)
        (wheel,) = Path(name).glob("*.whl")
        require_sound(wheel, files)
        for python in pythons:
            for source in (str(wheel), f"git+{repository.as_uri()}"):
                print(f"\n{python}, from {source}", flush=True)
                try_installing(os.path.abspath(shutil.which(python) or python), source)


if __name__ == "__main__":
    main(sys.argv[1:] or [sys.executable])
