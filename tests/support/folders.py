def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def with_files(folder, names):
    """Each file holds its own name."""
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(name)
    return folder


def linked_view(real, view):
    """A folder of links, as the hub's cache makes."""
    view.mkdir()
    for path in real.iterdir():
        (view / path.name).symlink_to(path)
    return view
