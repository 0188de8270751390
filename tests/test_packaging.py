"""The notebooks, and the package as users install it."""

import email
import os
import re
import site
import subprocess
import sys
import venv
import zipfile
from pathlib import Path

import nbclient
import nbformat
import pytest
import readme_renderer.markdown

ROOT = Path(__file__).parents[1]
pytestmark = pytest.mark.slow


@pytest.mark.parametrize("path", sorted((ROOT / "notebooks").glob("*.ipynb")), ids=lambda path: path.stem)
def test_a_notebook_runs_and_plots(path, model_folder, monkeypatch):
    monkeypatch.setenv("LORAGA_MODEL", str(model_folder))
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    notebook = nbformat.read(path, as_version=4)
    nbclient.NotebookClient(notebook, timeout=600, resources={"metadata": {"path": path.parent}}).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert any("image/png" in output.get("data", {}) for output in outputs)


def check_links(description):
    """In the page that PyPI's own renderer makes, each of the README's files is there at its commit."""
    page, home = readme_renderer.markdown.render(description), "https://github.com/owner/loraga"
    relative = re.findall(r"\]\((?!http)(.*?)\)", (ROOT / "README.md").read_text(encoding="utf-8"))
    pictures = re.findall(f'<img src="{home}/raw/c0ffee/(.*?)"', page)
    pages = re.findall(f'<a href="{home}/blob/c0ffee/(.*?)"', page)
    assert pictures == ["docs/demo.png"] and sorted(pictures + pages) == sorted(relative)
    assert all((ROOT / path.partition("#")[0]).is_file() for path in relative)


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_install_outside_the_checkout(source, model_folder, tmp_path):
    def run(*words):
        done = subprocess.run(
            list(map(str, words)), cwd=tmp_path, capture_output=True, text=True, env=environment
        )
        assert done.returncode == 0, done.stderr
        return done.stdout

    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    environment |= {"GITHUB_REPOSITORY": "owner/loraga", "GITHUB_SHA": "c0ffee"}
    package = f"git+file://{ROOT}"
    if source == "wheel":
        run(sys.executable, "-m", "build", "--outdir", "dist", ROOT)  # the wheel is built from the sdist
        (package,) = tmp_path.glob("dist/*.whl")
        run(sys.executable, "-m", "twine", "check", "--strict", *tmp_path.glob("dist/*"))
        with zipfile.ZipFile(package) as wheel:
            (metadata,) = (
                wheel.read(name).decode() for name in wheel.namelist() if name.endswith("METADATA")
            )
        assert "loraga train" in metadata and "](docs/" not in metadata
        check_links(email.message_from_string(metadata).get_payload())
    venv.create(tmp_path / "env", with_pip=True)
    run("env/bin/pip", "install", "--no-deps", package)
    # Borrow the dependencies, so as not to install torch again. The editable install does not come along.
    (packages,) = tmp_path.glob("env/lib/*/site-packages")
    (packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()))

    assert str(packages) in run("env/bin/python", "-c", "import loraga; print(loraga.__file__)")
    assert (packages / "loraga/py.typed").exists()
    assert "reloaded by stock PEFT" in run("env/bin/loraga", "demo", "--model", model_folder, "--steps", 2)
    run("env/bin/loraga", "init", ROOT / "configs/smollm2-cpu.yaml", f"model={model_folder}", "output=first")
    assert "LoRA-GA, format 2" in run("env/bin/python", "-m", "loraga", "inspect", "first")
