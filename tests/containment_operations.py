"""Random file operations. A test runs this for real and in the scratch layer, and compares what it prints."""

import errno
import glob
import io
import json
import os
import random
import shutil
import stat
import sys
from pathlib import Path

NAMES = ("a", "b", "c", "d")


def make_tree(root):
    for folder in ("a/a/b", "a/c", "d"):
        (root / folder).mkdir(parents=True)
    for name in ("b", "a/b", "a/a/a", "a/a/b/c", "d/a"):
        (root / name).write_text(f"real {name}")
    (root / "c").symlink_to("a/a")
    (root / "a/d").symlink_to(root / "b")
    (root / "d/b").symlink_to("c")


def snapshot(root):
    """Return all that is below a folder."""
    found = {}
    for item in os.scandir(root):
        if item.is_symlink():
            found[item.name] = ["link", os.path.basename(os.readlink(item))]
        elif item.is_dir():
            found[item.name] = snapshot(item.path)
        else:
            found[item.name] = [Path(item).read_text(), stat.S_IMODE(item.stat().st_mode)]
    return dict(sorted(found.items()))


def write(path, mode, text):
    with open(path, mode) as file:
        file.write(text)


def write_raw(path, text):
    with io.FileIO(path, "w") as file:
        file.write(text.encode())


def in_folder(folder, action):
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        return action(descriptor)
    finally:
        os.close(descriptor)


def inside(folder, action):
    before = os.getcwd()
    os.chdir(folder)
    try:
        return action(), os.path.relpath(os.getcwd(), before)
    finally:
        os.chdir(before)


def times(path, seconds):
    os.utime(path, (seconds, seconds))
    return os.stat(path).st_mtime


def operations(rng, root):
    def path():
        parts = rng.choices(NAMES, k=rng.choice((1, 1, 2, 2, 3)))
        text = rng.choice(("", "", "./", f"{root}/")) + "/".join(parts)
        return rng.choice((str, str, Path, os.fsencode))(text)

    one, two, name, text = path(), path(), rng.choice(NAMES), str(rng.random())[: rng.randrange(12)]
    mode, number = rng.choice(("w", "a", "x", "r+", "w+")), rng.randrange(20)
    word = os.fsdecode(one)
    return {
        "write": lambda: write(one, mode, text),
        "write again": lambda: write(two, "w", text),
        "write raw": lambda: write_raw(one, text),
        "write beside": lambda: write(f"{word}/../{name}", "a", text) if os.path.realpath(word) != root else None,
        "read": lambda: Path(word).read_text(),
        "touch": lambda: Path(word).touch(),
        "truncate": lambda: os.truncate(one, number),
        "mkdir": lambda: os.mkdir(one),
        "mkdir with slash": lambda: os.mkdir(word + "/"),
        "makedirs": lambda: os.makedirs(one, exist_ok=True),
        "unlink": lambda: os.remove(one),
        "rmdir": lambda: os.rmdir(one),
        "rmtree": lambda: shutil.rmtree(one) if number < 6 and not os.path.isfile(one) else None,
        "rename": lambda: os.rename(one, two),
        "replace": lambda: os.replace(two, one),
        "copy": lambda: shutil.copy2(word, os.fsdecode(two)) and None,
        "symlink": lambda: os.symlink(rng.choice((name, f"{root}/{name}", f"{name}/a")), one),
        "link": lambda: os.link(one, two),
        "chmod": lambda: os.chmod(one, rng.choice((0o700, 0o755))),
        "utime": lambda: times(one, number),
        "size": lambda: os.path.isfile(one) and os.path.getsize(one),
        "kinds": lambda: [test(one) for test in (os.path.exists, os.path.lexists, os.path.isdir, os.path.islink)],
        "slash": lambda: os.path.exists(word + "/"),
        "access": lambda: os.access(one, os.W_OK),
        "realpath": lambda: os.path.relpath(os.path.realpath(word), root),
        "listdir": lambda: sorted(map(repr, os.listdir(one))),
        "glob": lambda: sorted(glob.glob("*/*/*")),
        "walk": lambda: sorted((top, sorted(folders), sorted(files)) for top, folders, files in os.walk(".")),
        "chdir": lambda: inside(one, lambda: write(name, "a", text)),
        "unlink at": lambda: in_folder(one, lambda folder: os.unlink(name, dir_fd=folder)),
        "rename at": lambda: in_folder(one, lambda folder: os.rename(name, two, src_dir_fd=folder)),
        "list at": lambda: in_folder(one, lambda folder: sorted(os.listdir(folder))),
    }, f"{os.path.relpath(word, root)} {os.path.relpath(os.fsdecode(two), root)} {name} {mode}"


def run(root, seed, count):
    rng, log = random.Random(seed), []
    os.chdir(root)
    for _ in range(count):
        choices, arguments = operations(rng, root)
        name = rng.choice(list(choices))
        try:
            result = choices[name]()
        except OSError as error:
            result = errno.errorcode.get(error.errno, type(error).__name__)
        log.append([name, arguments, result])
    return [*log, snapshot(root)]


if __name__ == "__main__":
    folder, count, output = sys.argv[1:]
    logs = {seed: run(f"{folder}/{seed}", seed, int(count)) for seed in sorted(os.listdir(folder))}
    Path(output).write_text(json.dumps(logs))
