"""Knows the commands that only read, and so may really run."""

_ALWAYS = (
    "arch basename cat cut df dirname du echo egrep false ffprobe fc-list fgrep free getconf grep head id ldd ls lscpu "
    "lsb_release lspci md5sum nproc objdump printenv printf ps pwd readlink realpath seq sha1sum sha256sum sleep stat "
    "tail test tr true uname uptime wc which whoami zcat ["
)
_ONLY_WITH = {
    "clear": "",
    "date": "-u -R -I",
    "hostname": "-I -i -f -s --fqdn",
    "nvidia-smi": "-L -q -x -i -d --list-gpus topo -m",
    "sort": "-n -r -u -h -nr -rn",
    "stty": "size",
    "tput": "cols lines",
    "uniq": "-c",
}
_TOOLS = "c++ cc clang clang++ cmake cuobjdump ffmpeg g++ gcc git hipcc ld make ninja nvcc nvidia-smi ptxas"
_VERSION_FLAGS = ("--version", "-version", "-V", "-v", "-dumpversion", "-dumpfullversion")
_GIT_ALWAYS = (
    "cat-file describe diff diff-index log ls-files ls-tree merge-base rev-list rev-parse show show-ref status"
)
_GIT_ONLY_WITH = {
    "branch": "--show-current -a -r -v -vv --list",
    "remote": "-v get-url origin",
    "symbolic-ref": "--short -q HEAD",
    "tag": "--points-at -l --list",
}


def _is_git_query(words: list[str]) -> bool:
    while words and words[0].startswith(("-C", "--no-pager", "--git-dir=", "--work-tree=")):
        words = words[2 if words[0] == "-C" else 1 :]
    action, *rest = words or [""]
    if action == "config":
        return rest[:1] in (["--get"], ["--list"], ["-l"]) or (len(rest) == 1 and "." in rest[0])
    if action == "tag" and rest == ["--points-at", "HEAD"]:
        return True
    if action in _GIT_ONLY_WITH:
        return set(rest) <= set(_GIT_ONLY_WITH[action].split())
    return action in _GIT_ALWAYS.split() and not any(word.startswith("--output") for word in rest)


def is_query(program: str, words: list[str]) -> bool:
    """Say whether a program, by its bare name, changes nothing when it has these arguments."""
    if program in _ALWAYS.split():
        return True
    if program in _TOOLS.split() and len(words) == 1 and words[0] in _VERSION_FLAGS:
        return True
    if program == "git":
        return words == ["version"] or _is_git_query(words)
    if program == "ldconfig":  # without a flag it rewrites the system's cache
        return words == ["-p"]
    if program == "find":
        return not any(word.startswith(("-delete", "-exec", "-ok", "-fprint", "-fls")) for word in words)
    if program == "ffmpeg":  # decoding to a pipe is how some scripts load sound
        return words[-1:] in (["-"], ["pipe:"], ["pipe:1"]) and "-y" not in words
    if program == "date":
        words = [word for word in words if not word.startswith("+")]
    if program == "nvidia-smi":
        words = [word for word in words if not (word.startswith(("--query", "--format", "--id=")) or word.isdigit())]
    return program in _ONLY_WITH and set(words) <= set(_ONLY_WITH[program].split())
