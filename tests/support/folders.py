"""What a folder holds, and a Hub cache that serves folders with no network."""

import shutil

import huggingface_hub as hub


def contents(folder):
    """Every file's bytes, but for a save's own lock and stage."""
    files = {str(path.relative_to(folder)): path for path in folder.rglob("*") if path.is_file()}
    return {name: path.read_bytes() for name, path in files.items() if not name.startswith(".save")}


def publish(monkeypatch, cache, name, **revisions):
    """Serves these folders as the revisions of a Hub name. Returns their snapshots."""
    monkeypatch.setattr(hub.constants, "HF_HUB_CACHE", str(cache))
    monkeypatch.setattr(hub.constants, "HF_HUB_OFFLINE", True)
    repo, snapshots = cache / f"models--{name.replace('/', '--')}", {}
    (repo / "refs").mkdir(parents=True)
    for number, (revision, folder) in enumerate(revisions.items()):
        (repo / "refs" / revision).write_text(commit := str(number) * 40)
        snapshots[revision] = shutil.copytree(folder, repo / "snapshots" / commit)
    return snapshots
