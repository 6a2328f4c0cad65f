from tests import rigs


def run_python(folder, source, **settings):
    """What `source` prints as a program of its own, with these environment variables."""
    (script := folder / "program.py").write_text(source, "utf-8")
    done = rigs.run_python(script, timeout=120, **{"VK_INSTANCE_LAYERS": "", **settings})
    assert done.returncode == 0, done.stderr
    return done.stdout
